"""A call of an op without its data. It is tuned on made-up tensors of the same layout, never on the user's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime.layout import ALIGNMENT, ceil_div
from cutlass_ops.kernels.runtime.tuned import plain
from cutlass_ops.ops.operator import OPERATORS
from cutlass_ops.tuning.accuracy import Draw

Operands = dict[str, Any]

_STREAMED = ("b", "b0", "b1", "bs", "data", "k", "v")  # In a model, these come from memory and not from the L2.
_INDICES = ("offs", "gather", "seqlens", "mask", "page_table")  # Their values decide how much work there is.
_IMPLIED = ("out_dtype", "return_lse")  # by the outputs, of which a trial has only the first
_VARIATIONS = 6  # of those values
_PERIOD = 1_000_003  # A tensor repeats its values after so many: a prime, so that no two rows are alike.


@dataclass(frozen=True)
class Like:
    """A tensor's layout."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # from an aligned address

    @staticmethod
    def dense(dtype: torch.dtype, *shape: int, transposed: bool = False) -> "Like":
        tensor = torch.empty((*shape[:-2], shape[-1], shape[-2]) if transposed else shape, device="meta")
        return Like(dtype, shape, (tensor.mT if transposed else tensor).stride())

    @property
    def span(self) -> int:
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    def __str__(self) -> str:
        return f"{plain(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class Call:
    op: str
    device: torch.device
    arguments: tuple[tuple[str, Any], ...]  # of the op's `run_into`, with a Like for each tensor

    @staticmethod
    def of(op: str, device: torch.device, given: Mapping[str, Any]) -> "Call":
        """Describes a call by the op's arguments and `out`, which may be fake."""
        defaults = {
            name: None if x is MISSING else x for name, x in OPERATORS[op].defaults.items() if name not in _IMPLIED
        }
        return Call(
            op, device, tuple((name, _described(given.get(name, x))) for name, x in ({"out": None} | defaults).items())
        )

    @property
    def named(self) -> dict[str, Any]:
        return dict(self.arguments)

    @property
    def is_empty(self) -> bool:
        return any(0 in like.shape for _, argument in self.arguments for like in _likes(argument))

    @property
    def streamed_bytes(self) -> int:
        return sum(x.span * x.dtype.itemsize for name in _STREAMED for x in _likes(self.named.get(name)))

    def __str__(self) -> str:
        words = [self.op]
        for name, argument in self.arguments:
            if name in ("a", "q", *_STREAMED) and name != "v":
                words.append(f"{name}={'+'.join(map(str, _likes(argument)))}")
            elif argument is True or (name not in ("out", "v") and _likes(argument) and not name.startswith("scale")):
                words.append(name)
            elif isinstance(argument, str):
                words.append(argument)
        return " ".join(words)

    def operands(self, exact: bool = False, copies: int = 1) -> list[Operands]:
        """Returns sets of arguments to take in turn. With `exact`, the tensor cores lose nothing of a matmul's sums."""
        maker = _Maker(self, exact)
        first = {name: _each(x, maker.filled, name) for name, x in self.arguments if name not in _INDICES}
        streamed = [(name, x) for name, x in self.arguments if name in _STREAMED]
        sets = [
            first,
            *(first | {name: _each(x, maker.filled, name) for name, x in streamed} for _ in range(1, copies)),
        ]
        indices = [(name, x) for name, x in self.arguments if name in _INDICES]
        variations = [
            {name: x and maker.indices(name, x, turn) for name, x in indices}
            for turn in range(_VARIATIONS if any(x for _, x in indices) else 1)
        ]
        count = len(variations) * ceil_div(copies, len(variations))
        return [sets[turn % copies] | variations[turn % len(variations)] for turn in range(count)]


class _Maker:
    def __init__(self, call: Call, exact: bool) -> None:
        self._named, self._exact, self._draw = call.named, exact, Draw(call.device)
        self._on_host = Draw("cpu")
        depth = self._named["a"].shape[-1] if "a" in self._named else 1
        self._factor = 2.0 ** -round(math.log2(depth) / 4)  # Two of them make a product about 1.

    def filled(self, name: str, like: Like) -> Tensor:
        period = self._values(name, like.dtype, [min(like.span, _PERIOD)]).view(torch.uint8)
        memory = period.repeat(ceil_div(like.span, _PERIOD)).view(like.dtype)
        return memory.as_strided(like.shape, like.strides, like.offset)

    def _values(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        draw = self._draw
        if name == "data":
            return draw.integers([shape[0] * dtype.itemsize], torch.uint8, 0, 255)
        if name.startswith("scale"):
            return draw.around(shape, 2**-4 if name == "scales" else self._factor, dtype)
        if name.endswith("scale") or name == "row_weight":
            return draw.around(shape, 1, dtype)
        if name == "zeros" or not dtype.is_floating_point:
            return draw.integers(shape, dtype, 0 if name == "zeros" else -7, 7)
        step = self._factor**2 if name == "a" and dtype.itemsize > 1 else 1
        if self._exact and "a" in self._named:
            return draw.integers(shape, dtype, -2, 2, step)
        return (step * draw.normal(shape, torch.float32)).to(dtype)

    def indices(self, name: str, like: Like, turn: int) -> Tensor:
        shape = [size if step else 1 for size, step in zip(like.shape, like.strides, strict=True)]
        values = self._index_values(name, like.dtype, shape, turn)
        return values.to(self._draw.device, like.dtype).contiguous().expand(like.shape)

    def _index_values(self, name: str, dtype: torch.dtype, shape: list[int], turn: int) -> Tensor:
        named, draw = self._named, self._on_host
        if name == "offs":  # Each row goes to a group at random.
            a, b, out = (named[each].shape for each in ("a", "b", "out"))
            total = a[1] if len(a) == len(b) else out[len(a) > len(b)]
            return (draw.permutation(total * shape[0], torch.int64)[:total] % shape[0]).bincount(None, *shape).cumsum(0)
        if name in ("gather", "page_table"):
            choices = named["a" if name == "gather" else "k"].shape[0]
            order = draw.permutation(max(choices, math.prod(shape)), torch.int64)
            return order[: math.prod(shape)].view(shape) % choices
        capacity = named["k"].shape[2] * (named["page_table"].shape[1] if named["page_table"] else 1)
        if name == "seqlens":
            return _lengths(shape[0], capacity, turn)
        lengths = _lengths(shape[0], capacity, turn).view(-1, 1, 1, 1) if len(shape) == 4 else capacity
        is_live = (torch.arange(shape[-1] if shape else 1, device="cpu") < lengths).expand(shape or [1]).reshape(shape)
        return is_live if dtype == torch.bool else torch.where(is_live, 0.0, -torch.inf)


def _lengths(batch: int, capacity: int, turn: int) -> Tensor:
    """Returns ragged, full or quarter-full lengths. A cache fills as a model generates, so a choice must suit all."""
    ragged = [capacity * (row + 1) // (batch + 1) for row in range(batch)]
    return torch.tensor((ragged, [capacity] * batch, [capacity // 4] * batch)[turn % 3], device="cpu").clamp(min=1)


def _described(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        offset = _described(argument.storage_offset()) % (ALIGNMENT // argument.itemsize)
        return Like(argument.dtype, _described(argument.shape), _described(argument.stride()), offset)
    if isinstance(argument, (list, tuple)):
        return tuple(map(_described, argument))
    return argument.node.hint if isinstance(argument, (torch.SymInt, torch.SymFloat)) else argument


def _likes(argument: Any) -> list[Like]:
    return [x for x in (argument if isinstance(argument, tuple) else [argument]) if isinstance(x, Like)]


def _each(argument: Any, make: Callable[[str, Like], Tensor], name: str) -> Any:
    if isinstance(argument, tuple):
        return [_each(entry, make, name) for entry in argument]
    return make(name, argument) if isinstance(argument, Like) else argument
