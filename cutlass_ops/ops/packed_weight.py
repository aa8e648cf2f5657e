"""`PackedWeight`: the weight of `mixed_mm`, as users keep it.

Files written by `torch.save` name this module and the class, so neither can be renamed.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from cutlass_ops.kernels.gemm.formats.integers import INTEGERS
from cutlass_ops.kernels.gemm.formats.packed import ENCODINGS
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.checks import check_are_tensors, check_tensor, either, refuse_shape
from cutlass_ops.ops.packed_operand import PackedOperand

_HEADER_LENGTHS = {1: 7, 2: 10}  # by format version. A weight is saved in the oldest that can hold it.
_TENSORS = ("data", "scales", "zeros", "permutation", "column_scales")
_FORMAT = ("k", "n", "bits", "signed", "encoding", "experts", "version")


class _Header(NamedTuple):
    version: int
    bits: int
    signed: int
    k: int
    n: int
    has_zeros: int
    has_permutation: int
    has_column_scales: int = 0
    encoding: int = 0
    experts: int = 0


class PackedWeight(nn.Module):
    """The `[K, N]` weight `(q - zeros) * scales`, with `q` in 4 or 8 bits. `pack_weight` makes one.

    `encoding` says what the bits of `q` stand for. A stack `[G, K, N]` has `experts = G`, and any other weight 0.

    As an attribute of a module, it is in the module's `state_dict` and moves with it. No cast changes its dtypes.
    Like a tensor's, its own `to`, `cuda` and `cpu` return the moved weight and leave this one where it is.

    With a `permutation`, stored row `i` is row `permutation[i]` of the weight, and the groups are of stored rows.
    A stack has one for each expert.
    """

    data: Tensor
    scales: Tensor
    zeros: Tensor | None
    permutation: Tensor | None
    column_scales: Tensor | None

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        permutation: Tensor | None = None,
        *,
        k: int,
        bits: int,
        signed: bool,
        encoding: str = INTEGERS.name,
        column_scales: Tensor | None = None,
    ) -> None:
        """Takes tensors that are already packed, and copies none."""
        super().__init__()
        optional: dict[str, Any] = {"zeros": zeros, "permutation": permutation, "column_scales": column_scales}
        check_are_tensors({"data": data, "scales": scales}, optional)
        stack = tuple(scales.shape[:1]) if scales.ndim == 3 else ()
        n = PackedOperand(data, scales, zeros, bits, signed, encoding, column_scales).check(k, data.device, stack)
        packed_layout.check_scale_values(scales)
        if stack == (0,):
            raise ValueError("scales is of an empty stack; it must be of at least one expert")
        if zeros is not None and not zeros.is_floating_point():
            packed_layout.check_integers("zeros", zeros, bits, signed, is_zero_point=True)
        if permutation is not None:
            _check_permutation(permutation, stack, k, data.device)
        self.k, self.n, self.bits, self.signed, self.encoding, self.experts = k, n, bits, signed, encoding, sum(stack)
        self.version = 2 if stack or encoding != INTEGERS.name else 1
        for name, tensor in zip(_TENSORS, (data, scales, *optional.values()), strict=True):
            self.register_buffer(name, tensor)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-2], self.k, self.n))

    @property
    def operand(self) -> PackedOperand:
        """What the ops take of it, which leaves out the permutation."""
        return PackedOperand(
            self.data, self.scales, self.zeros, self.bits, self.signed, self.encoding, self.column_scales
        )

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def dtype(self) -> torch.dtype:
        """That of `data`. Code that finds an integer dtype on a layer's weight takes the layer for a quantized one."""
        return self.data.dtype

    @property
    def group_size(self) -> int:
        """The number of rows that share a scale, which is K if the scales are per channel."""
        return self.k // self.scales.shape[-2]

    def unpack(self) -> Tensor:
        """Returns `q` as `pack_weight` takes it: int8 if it is signed, e4m3 in FP8, and else uint8."""
        return self._in_order(self._stored_codes()).clone(memory_format=torch.contiguous_format)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weight, computed in fp32."""
        values = packed_layout.dequantize(self._stored_codes(), self.scales, self.zeros, ENCODINGS[self.encoding])
        if self.column_scales is not None:
            values = values * self.column_scales.unsqueeze(-2)
        return self._in_order(values).to(dtype)

    def _stored_codes(self) -> Tensor:
        return packed_layout.unpack(self.data, self.k, self.n, self.bits, self.signed)

    def _in_order(self, rows: Tensor) -> Tensor:
        if self.permutation is None:
            return rows
        places = self.permutation.argsort()
        return rows[torch.arange(self.experts, device=self.device)[:, None], places] if self.experts else rows[places]

    def extra_repr(self) -> str:
        kind = f"bits={self.bits}, signed={self.signed}" if self.encoding == INTEGERS.name else self.encoding
        stack = f"experts={self.experts}, " if self.experts else ""
        return f"{stack}k={self.k}, n={self.n}, {kind}, group_size={self.group_size}"

    # Moving

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return nn.Module.to(copy.copy(self), *args, **kwargs)

    def cuda(self, device: int | torch.device | None = None) -> Self:
        return nn.Module.cuda(copy.copy(self), device)

    def cpu(self) -> Self:
        return self.to("cpu")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keeping_dtype, recurse)

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        nn.Module.__init__(clone)
        clone._take_format(self)
        for name in _TENSORS:
            clone.register_buffer(name, getattr(self, name))
        return clone

    def _take_format(self, other: "PackedWeight") -> None:
        for name in _FORMAT:
            setattr(self, name, getattr(other, name))

    # Saving and loading. The header is no buffer, so that no call reads it from a device and `to_empty` spares it.

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], prefix: str = "") -> Self:
        """Returns the weight whose `state_dict` keys start with `prefix`, such as `"layers.0.weight."`, uncopied."""
        header = _read_header(f"{prefix}header", state.get(f"{prefix}header"))
        tensors = [state.get(prefix + name) for name in _TENSORS]
        expected = (True, True, header.has_zeros, header.has_permutation, header.has_column_scales)
        for name, tensor, is_expected in zip(_TENSORS, tensors, expected, strict=True):
            if (tensor is not None) != bool(is_expected):
                came, accepted = ("missing", "present") if is_expected else ("present", "absent")
                raise ValueError(f"{prefix}{name} is {came}; it must be {accepted}, as the header says")
        data, scales = state[f"{prefix}data"], state[f"{prefix}scales"]
        encoding, stack = list(ENCODINGS.values())[header.encoding], (header.experts,) * bool(header.experts)
        packed_layout.check_scales(scales, header.k, header.n, data.device, encoding, stack)
        return cls(
            data, scales, tensors[2], tensors[3], k=header.k, bits=header.bits, signed=bool(header.signed),
            encoding=encoding.name, column_scales=tensors[4],
        )  # fmt: skip

    def _header(self) -> list[int]:
        optional = (getattr(self, name) is not None for name in _TENSORS[2:])
        sizes, encoding = (self.bits, self.signed, self.k, self.n), list(ENCODINGS).index(self.encoding)
        return list(map(int, (self.version, *sizes, *optional, encoding, self.experts)))[
            : _HEADER_LENGTHS.get(self.version)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {"header": self._header(), **{name: getattr(self, name) for name in _TENSORS}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(self.from_state_dict(state).__dict__)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}header"] = torch.tensor(self._header(), dtype=torch.int32, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes the saved weight's bits, groups and dtypes. A plain copy would cast its tensors to ours."""
        if any(prefix + name in state_dict for name in ("header", *_TENSORS)):
            saved = self.from_state_dict(state_dict, prefix)
            if saved.shape != self.shape:
                shapes = f"the saved weight is {list(saved.shape)}, and this one is {list(self.shape)}"
                error_msgs.append(f"size mismatch for {prefix}data: {shapes}")
                return
            self._make_room_for(saved)
        else:
            missing_keys.append(f"{prefix}header")
        tensors = {key: value for key, value in state_dict.items() if key != f"{prefix}header"}
        super()._load_from_state_dict(
            tensors, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _make_room_for(self, saved: "PackedWeight") -> None:
        """Reallocates the tensors that differ from `saved`'s. The others stay, as a captured graph may read them."""
        device = self.device
        self._take_format(saved)
        for name in _TENSORS:
            ours, theirs = getattr(self, name), getattr(saved, name)
            if theirs is None:
                setattr(self, name, None)
            elif ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                setattr(self, name, torch.empty(theirs.shape, dtype=theirs.dtype, device=device))


def _read_header(name: str, header: Tensor | list[int] | None) -> _Header:
    if header is None:
        raise ValueError(f"{name} is missing; it must be present, as it has the format version")
    if isinstance(header, Tensor):
        check_tensor(name, header, (torch.int32,), header.device)
        header = header.flatten().tolist()
    if header and header[0] not in _HEADER_LENGTHS:
        raise ValueError(
            f"{name} has the unknown format version {header[0]}; it must be {either(_HEADER_LENGTHS)}. "
            "A newer release of cutlass-ops may read it"
        )
    fields = _Header._fields[: _HEADER_LENGTHS[header[0] if header else 1]]
    if len(header) != len(fields):
        raise ValueError(f"{name} has {len(header)} entries; it must be [{', '.join(fields)}]")
    if (encoding := _Header(*header).encoding) not in range(len(ENCODINGS)):
        raise ValueError(
            f"{name} has the unknown encoding {encoding}; it must be below {len(ENCODINGS)}. "
            "A newer release of cutlass-ops may read it"
        )
    return _Header(*header)


def _check_permutation(permutation: Tensor, stack: tuple[int, ...], k: int, device: torch.device) -> None:
    check_tensor("permutation", permutation, (torch.int32,), device)
    if permutation.shape != (*stack, k):
        refuse_shape("permutation", permutation, f"[{'G, ' * len(stack)}K] = {[*stack, k]}")
    if not permutation.is_meta and not (permutation.sort().values == torch.arange(k, device=device)).all():
        raise ValueError(f"permutation has a repeated or unknown row; it must be an order of 0 to {k - 1}")


torch.serialization.add_safe_globals([PackedWeight])
