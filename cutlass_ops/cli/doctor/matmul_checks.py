"""Checks of the matmuls. Operands are small integers, so every sum is exact in whatever order it is taken."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.cli.doctor.check import Check
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES, TileSpec
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.activation import Activation
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.kernels.gemm.epilogue.gate import PLAIN_GATE, Gate
from cutlass_ops.kernels.gemm.epilogue.out_scale import OutScale
from cutlass_ops.kernels.gemm.epilogue.residual import Residual
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.epilogue.zero_point import ZeroPoint
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.ops.grouped.gate import gate_arguments
from cutlass_ops.tuning.accuracy import Draw

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_ROWS = (3, 50, 300, 1100)  # one for each range in which the launchers choose another kind of tile


@dataclass(frozen=True, kw_only=True)
class Matmul(Check):
    sizes: tuple[int, ...]  # M; or of each group, along the dimension that differs
    n: int  # of the output
    k: int  # In Form.RAGGED_K it is M.
    a: torch.dtype
    b: torch.dtype
    epilogue: Epilogue  # Operands of one byte are scaled, whether it says so or not.
    fast_accum: bool = False
    form: Form = Form.DENSE
    k_major: tuple[bool, ...] = (True, True)
    gather: torch.dtype | None = None
    blockwise: bool = False
    packed: Packed | None = None
    members: int = 1

    def call(self, draw: Draw) -> Callable[[], Any]:
        return getattr(self, f"_{self.op}")(draw)

    def _scaled_mm(self, draw: Draw) -> Callable[[], Any]:
        (m,), terms = self.sizes, self.epilogue
        a, b = self._a(draw, m, self.k), self._b(draw, self.k, self.n)
        more = {"residual": _optional(draw, (m, self.n), self._dtype("residual")), **self._options()}
        if terms.has(ZeroPoint):
            more |= {"azp": draw.integers((m, 1), torch.int32, -2, 2), "azp_adj": b.sum(0, True, dtype=torch.int32)}
        if terms.has(OutScale):
            more["out_scale"] = draw.around((), 1)
        scales = self._scale_a(draw, a), self._scale_b(draw, b)
        bias = self._bias(draw, self.n)
        return partial(cutlass_ops.scaled_mm, a, b, *scales, bias=bias, activation=self._activation, **more)

    def _mm(self, draw: Draw) -> Callable[[], Any]:
        (m,) = self.sizes
        return partial(
            cutlass_ops.mm, self._a(draw, m, self.k), self._b(draw, self.k, self.n), bias=self._bias(draw, self.n),
            activation=self._activation, residual=_optional(draw, (m, self.n), self._dtype("residual")),
        )  # fmt: skip

    def _dual_mm(self, draw: Draw) -> Callable[[], Any]:
        a, b0, b1 = self._a(draw, *self.sizes, self.k), self._b(draw, self.k, self.n), self._b(draw, self.k, self.n)
        return partial(
            cutlass_ops.dual_mm, a, b0, b1, scale_a=self._scale_a(draw, a), scale_b0=self._scale_b(draw, b0),
            scale_b1=self._scale_b(draw, b1), bias0=self._bias(draw, self.n), bias1=self._bias(draw, self.n),
            activation=self._activation, **self._options(),
        )  # fmt: skip

    def _merged_mm(self, draw: Draw) -> Callable[[], Any]:
        a = self._a(draw, *self.sizes, self.k)
        bs = [self._b(draw, self.k, n) for n in (self.n, 8, 200, 72)[: self.members]]
        scales_b: Any = [self._scale_b(draw, b) for b in bs] if self.a.itemsize == 1 else None
        return partial(
            cutlass_ops.merged_mm, a, bs, scale_a=self._scale_a(draw, a), scales_b=scales_b,
            biases=[self._bias(draw, b.shape[1]) for b in bs], **self._options(),
        )  # fmt: skip

    def _mixed_mm(self, draw: Draw) -> Callable[[], Any]:
        assert self.packed is not None
        bits, signed, group, scale_dtype, has_zeros, _ = self.packed
        low, groups = -(2 ** (bits - 1)) * signed, (self.k // (group or self.k), self.n)
        q = draw.integers((self.k, self.n), torch.int8 if signed else torch.uint8, low, low + 2**bits - 1)
        zeros = draw.integers(groups, torch.int16, low, low + 2**bits - 1) if has_zeros else None
        weight = cutlass_ops.pack_weight(q, draw.around(groups, 2 ** -(bits + 4), scale_dtype), zeros, bits=bits)
        a, bias = self._a(draw, *self.sizes, self.k), self._bias(draw, self.n)
        return partial(cutlass_ops.mixed_mm, a, weight, bias=bias, activation=self._activation)

    def _grouped_mm(self, draw: Draw) -> Callable[[], Any]:
        terms, groups = self.epilogue, len(self.sizes)
        n, total = self.n * terms.sides, sum(self.sizes)
        offs: Tensor | None = draw.given(list(itertools.accumulate(self.sizes)), torch.int32)
        scale_shapes: tuple[tuple[int, ...], ...]
        if self.form == Form.RAGGED_K:
            total += -total % 16
            a, b = self._a(draw, self.k, total), self._b(draw, total, n)
            scale_shapes = (groups * self.k,), (groups * n,)
        elif self.form == Form.BATCHED:
            a, b, offs = self._a(draw, groups, max(self.sizes), self.k), self._b(draw, groups, self.k, n), None
            scale_shapes = tuple(a.shape[:2]), (groups, n)
        else:
            total += 8 + -total % 8  # Some rows are past the last group.
            a, b = self._a(draw, total, self.k), self._b(draw, groups, self.k, n)
            scale_shapes = (total,), (groups, n)
        gather = draw.permutation(total, self.gather) if self.gather else None
        scale_a, scale_b = (self._scale(draw, shape) for shape in scale_shapes)
        return partial(
            cutlass_ops.grouped_mm, a, b, offs, scale_a=scale_a, scale_b=scale_b, bias=self._bias(draw, groups, n),
            activation=self._activation, gated=terms.gate is not None, gather=gather,
            row_weight=_optional(draw, (total,), self._dtype("row_weight")),
            **gate_arguments(terms.gate or PLAIN_GATE), **self._options(),
        )  # fmt: skip

    def _grouped_mm_list(self, draw: Draw) -> Callable[[], Any]:
        terms = self.epilogue
        shapes = [(m, (self.n - 8 * i) * terms.sides, self.k - 16 * i) for i, m in enumerate(self.sizes)]
        a, b = [self._a(draw, m, k) for m, _, k in shapes], [self._b(draw, k, n) for _, n, k in shapes]
        lists: dict[str, Any] = {}
        if self.a.itemsize == 1:
            lists |= {"scale_a": [self._scale_a(draw, x) for x in a], "scale_b": [self._scale_b(draw, x) for x in b]}
        if terms.has(Bias):
            lists["bias"] = [self._bias(draw, n) for _, n, _ in shapes]
        options = {"activation": self._activation, "gated": terms.gate is not None, **self._options()}
        return partial(cutlass_ops.grouped_mm, a, b, **lists, **options)

    @property
    def _activation(self) -> str | None:
        plain = next((term.name for term in self.epilogue.terms if isinstance(term, Activation)), None)
        return self.epilogue.gate.activation if self.epilogue.gate else plain

    def _dtype(self, operand: str) -> torch.dtype | None:
        return next((each.content for each in self.epilogue.operands if each.name == operand), None)

    def _options(self) -> dict[str, Any]:
        return {"out_dtype": self.epilogue.out, "fast_accum": self.fast_accum}

    def _a(self, draw: Draw, *shape: int) -> Tensor:
        return _operand(draw, shape, self.a, self.k_major[0], 1)

    def _b(self, draw: Draw, *shape: int) -> Tensor:
        return _operand(draw, shape, self.b, not self.k_major[1], 1 if self.b.itemsize == 1 else 2**-6)

    def _scale_a(self, draw: Draw, a: Tensor) -> Any:
        return self._scale(draw, (len(a), ceil_div(a.shape[1], BLOCK) if self.blockwise else 1))

    def _scale_b(self, draw: Draw, b: Tensor) -> Any:
        return self._scale(draw, [ceil_div(size, BLOCK) for size in b.shape] if self.blockwise else (1, b.shape[1]))

    def _scale(self, draw: Draw, shape: Sequence[int]) -> Tensor | None:
        return draw.around(shape, (4 * self.k) ** -0.25) if self.a.itemsize == 1 else None

    def _bias(self, draw: Draw, *shape: int) -> Tensor | None:
        return _optional(draw, shape, self._dtype("bias"))


@dataclass(frozen=True, kw_only=True)
class SmallTerms(Check):
    """FP8 tensor cores may drop the small terms that follow a large one. Without `fast_accum` these must count."""

    m: int

    def call(self, draw: Draw) -> Callable[[], Any]:
        a, b = (torch.ones(rows, 16384, device=draw.device) for rows in (self.m, 256))
        a[:, 0] = b[:, 0] = 256
        one = torch.ones((), device=draw.device)
        return partial(cutlass_ops.scaled_mm, a.to(_E4M3), b.to(_E4M3).mT, one, one, out_dtype=_FP32)


def checks(op: str, specs: Sequence[Any], sm_count: int) -> Iterator[Check]:
    """Yields a check of each spec; then, on the default config, of the terms, layouts and forms that no spec has."""
    of_specs = [_of_spec(op, spec, sm_count) for spec in specs if isinstance(spec, TileSpec)]
    yield from of_specs
    for dtype, rows in itertools.product(dict.fromkeys(check.a for check in of_specs), _ROWS):
        like = next(check for check in of_specs if check.a == dtype)
        sizes = (rows,) if len(like.sizes) == 1 else _group_sizes(rows)
        epilogue = Epilogue(_BF16 if dtype.itemsize == 1 else dtype, (PLAIN_GATE,) * (op == "dual_mm"))
        plain = Matmul(
            op=op, name="", is_optional=True, sizes=sizes, n=1000, k=1152, a=dtype, b=dtype, epilogue=epilogue,
            form=like.form, packed=like.packed, members=like.members,
        )  # fmt: skip
        for name, check in _variations(plain):
            yield replace(check, name=f"{name}, {_named(dtype)}, {rows} rows")
    if op == "scaled_mm":
        yield from (SmallTerms(op=op, name=f"small terms, {m} rows", m=m) for m in (5, 300))


def _of_spec(op: str, spec: TileSpec, sm_count: int) -> Matmul:
    """Returns a check in which every CTA gets several tiles, the last ones partial, and K goes round the pipeline."""
    config = spec.config
    height = config.tile_m * config.cluster_m
    k = STAGE_K_BYTES // spec.a.itemsize * (config.stages * config.split_k + 1) + 48
    if spec.form in (Form.RAGGED_M, Form.RAGGED_K, Form.LIST):
        sizes, down = _group_sizes(height), 8
    else:
        down = 1 if config.swap else 3
        sizes = (down * height - 3,) * (2 if spec.form == Form.BATCHED else 1)
    across = ceil_div(2 * sm_count * spec.ctas_per_sm + 1, down * config.cluster) * config.cluster_n
    if spec.packed:
        k = 128 * (config.stages * config.split_k + 1)
    is_fp8 = spec.a in (_E4M3, _E5M2)
    return Matmul(
        op=op, name=f"{spec.name}, {_named(spec.a)}", config=config, sizes=sizes, n=across * spec.out_tile_n - 8, k=k,
        a=spec.a, b=spec.b, epilogue=spec.epilogue, fast_accum=is_fp8 and not spec.promote, form=spec.form,
        k_major=spec.k_major, gather=spec.gather, blockwise=bool(spec.blockwise), packed=spec.packed,
        members=spec.members,
    )  # fmt: skip


def _variations(plain: Matmul) -> Iterator[tuple[str, Matmul]]:
    op, out = plain.op, plain.epilogue.out
    zero_point = [ZeroPoint(torch.int32, torch.int32)] * (plain.a == torch.int8)
    more = {
        "scaled_mm": (Activation("gelu"), Residual(out), OutScale(_FP32), *zero_point),
        "mm": (Activation("gelu"), Residual(out)),
        "dual_mm": (Gate(activation="gelu"),),
        "merged_mm": (),
        "grouped_mm": (Gate(activation="gelu"), RowWeight(_FP32)),
    }.get(op, (Activation("gelu"),))
    gather = torch.int32 if op == "grouped_mm" else None
    yield "the whole epilogue", replace(plain, epilogue=Epilogue(out, (Bias(_FP32), *more)), gather=gather)
    yield "odd sizes", replace(plain, n=203, k=plain.k if plain.packed else 1001)
    if plain.a == _E4M3:
        out = _E4M3 if op == "scaled_mm" else _FP32
        yield f"e5m2 to {_named(out)}", replace(plain, a=_E5M2, epilogue=replace(plain.epilogue, out=out))
    if plain.a == _BF16 and not plain.packed:
        other = replace(plain, a=_FP16, b=_FP16, epilogue=replace(plain.epilogue, out=_FP16))
        yield "fp16 with N innermost", replace(other, k_major=(True, False))
    if op == "grouped_mm":
        gated = Epilogue(out, (Bias(_FP32), Gate(True, 1.5, 1.702, 1.0, "silu"), RowWeight(_FP32)))
        k_major = (True, plain.a.itemsize == 1)
        yield "an interleaved, clamped gate", replace(plain, epilogue=gated, gather=gather, k_major=k_major)
        yield "a batch", replace(plain, form=Form.BATCHED)
        yield "groups along K", replace(plain, form=Form.RAGGED_K, k=264, k_major=(plain.a.itemsize == 1,) * 2)


def _group_sizes(tile: int) -> tuple[int, ...]:
    return 1, tile + 2, 0, tile // 2 + 1, 2 * tile, 0, tile - 1, 3


def _operand(draw: Draw, shape: Sequence[int], dtype: torch.dtype, is_row_major: bool, step: float) -> Tensor:
    if is_row_major:
        return draw.integers(shape, dtype, -2, 2, step)
    return draw.integers((*shape[:-2], shape[-1], shape[-2]), dtype, -2, 2, step).mT


def _optional(draw: Draw, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor | None:
    return draw.normal(shape, dtype) if dtype else None


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
