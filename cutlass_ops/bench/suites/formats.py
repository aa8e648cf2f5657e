"""The other quantized formats: int8 operands, FP8 with blockwise scales, and 4-bit or 8-bit weights."""

import copy
import functools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import reference
from cutlass_ops.bench.baselines import (
    DEEPGEMM,
    HUMMING,
    Adapter,
    Calls,
    compiled,
    deepgemm,
    humming,
    like,
    max_autotune,
)
from cutlass_ops.bench.cases import FLOOR, Suite, Target
from cutlass_ops.bench.inputs import MLP, MLP_ROWS, Inputs, floor_bytes
from cutlass_ops.bench.kernel_case import Problem
from cutlass_ops.bench.reference import BLOCK
from cutlass_ops.bench.suites import grouped
from cutlass_ops.bench.suites.fused import Dual
from cutlass_ops.bench.suites.matmul import Gemm, stock_scaled_mm
from cutlass_ops.tuning.timing import rotated

_MAX_TINYGEMM_ROWS = 256  # With more it is many times slower than cuBLAS, and takes long to time.
_TINYGEMM_K_TILES = 8


@dataclass(frozen=True)
class Int8(Gemm):
    """`torch._int_mm` refuses up to 16 rows."""

    zero_points: bool = False

    label = "int8"

    def optional_baselines(self) -> dict[str, Adapter]:
        return max_autotune(_scaled_int_mm) if self.m > 16 else {}

    def problem(self, make: Inputs) -> Problem:
        m, n, k = self.m, self.n, self.k
        integers = partial(torch.randint, -128, 128, dtype=torch.int8, device=make.device)
        a, b = integers((m, k)), integers((n, k)).T
        scales = make.scales(k, m, 1) / 64, make.scales(k, 1, n) / 64
        zeros: dict[str, Any] = {}
        if self.zero_points:
            zeros = {"azp": integers((m, 1)).int(), "azp_adj": b.sum(0, keepdim=True, dtype=torch.int32)}
        ours = [partial(cutlass_ops.scaled_mm, a, each, *scales, **zeros) for (each,) in make.rotation(b)]
        problem = self.product(ours, {"compiled": like(ours, compiled(_scaled_int_mm))} if m > 16 else {}, "bf16")
        problem.expected = lambda: reference.matmul(a - zeros.get("azp", 0), b, *scales)
        return problem


def _scaled_int_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, **zeros: Tensor) -> Tensor:
    sums = torch._int_mm(a, b) - zeros["azp"] * zeros["azp_adj"] if zeros else torch._int_mm(a, b)
    return (sums * scale_a * scale_b).bfloat16()


@dataclass(frozen=True)
class Blockwise(Gemm):
    """cuBLAS takes only a multiple of 4 rows, and both scales only column-major."""

    label = "blockwise"

    def optional_baselines(self) -> dict[str, Adapter]:
        return ({} if self.m % 4 else max_autotune(stock_scaled_mm)) | {DEEPGEMM: deepgemm.scaled_mm}

    def problem(self, make: Inputs) -> Problem:
        m, n, k = self.m, self.n, self.k
        a, b = make.activations(m, k, "exact"), make.weight(k, n, "exact")
        scales = make.scales(k, k // BLOCK, m).T, make.scales(k, n // BLOCK, k // BLOCK).T
        deepgemm.round_scales(*scales)
        ours = [partial(cutlass_ops.scaled_mm, a, each, *scales) for (each,) in make.rotation(b)]
        return self.product(ours, {} if m % 4 else {"torch": like(ours, stock_scaled_mm)}, "exact")


@dataclass(frozen=True)
class BlockwiseDual(Dual):
    mode: str = "exact"

    label = "blockwise_dual"

    def optional_baselines(self) -> dict[str, Adapter]:
        return {}

    def problem(self, make: Inputs) -> Problem:
        return _in_blocks(super().problem(make), self.k)


@dataclass(frozen=True)
class BlockwiseExperts(grouped.Experts):
    mode: str = "exact"

    label = "blockwise_grouped"

    def optional_baselines(self) -> dict[str, Adapter]:
        return {DEEPGEMM: deepgemm.grouped_mm}

    def problem(self, make: Inputs) -> Problem:
        return _in_blocks(super().problem(make), self.k)


def _in_blocks(rowwise: Problem, k: int) -> Problem:
    """Poses a rowwise problem in blocks too, with the same answer: along K, the two scales vary inversely."""
    given: dict[str, Tensor] = {name: x for name, x in rowwise.ours[0].keywords.items() if name.startswith("scale_")}
    deepgemm.round_scales(*given.values())
    factors = 2.0 ** torch.randint(-2, 3, (k // BLOCK,), device=given["scale_a"].device)
    blocks = {"scale_a": given.pop("scale_a").reshape(-1, 1) * factors}
    for name, scale in given.items():
        by_block = scale.unflatten(-1, (-1, BLOCK))
        shared = by_block[..., 0].clone()
        by_block.copy_(shared[..., None])  # In place, so that the rowwise calls and the reference see it.
        blocks[name] = (shared[:, None] if name == "scale_b" else shared) / factors[:, None]
    ours = [partial(call, **blocks) for call in rowwise.ours]
    return Problem(ours, {}, rowwise.expected, rowwise.tolerance, rowwise.floor_bytes, {"rowwise": rowwise.ours})


@dataclass(frozen=True)
class Mixed(Gemm):
    bits: int  # 4: unsigned, with a scale and a zero for each group. 8: signed, with a scale for each column.

    label = "mixed"

    def optional_baselines(self) -> dict[str, Adapter]:
        return {HUMMING: humming.mixed_mm} if self.bits == 4 else {}

    def problem(self, make: Inputs) -> Problem:
        n, k, nbytes = self.n, self.k, self.n * self.k * self.bits // 8
        a, zeros, groups = make.activations(self.m, k, "bf16"), None, k // BLOCK if self.bits == 4 else 1
        if self.bits == 4:
            q = torch.randint(16, (n, k), dtype=torch.uint8, device=make.device).T
            zeros = torch.randint(6, 11, (groups, n), dtype=torch.uint8, device=make.device)
        else:
            q = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=make.device).T
        scales = make.around(2.0 ** (2 - self.bits), groups, n).bfloat16()
        wide = reference.dequantize(q, scales)
        if zeros is not None:
            wide -= (zeros.float() * scales).repeat_interleave(BLOCK, 0)
        packed = cutlass_ops.pack_weight(q, scales, zeros, bits=self.bits)
        ours = [partial(cutlass_ops.mixed_mm, a, copy.deepcopy(packed)) for _ in range(make.copies(nbytes))]
        dense = make.rotation(wide.bfloat16().T.contiguous().T)
        baselines: dict[str, Calls] = {"cublas": [partial(torch.mm, a, *each) for each in dense]}
        if zeros is not None and self.m <= _MAX_TINYGEMM_ROWS:
            baselines["tinygemm"] = _tinygemm(a, q, scales, zeros, len(ours))
        # The weights are rounded to bf16, and so is the result.
        return Problem(ours, baselines, lambda: a.float() @ wide, 2**-7, floor_bytes(a, nbytes + scales.nbytes, n))


def _tinygemm(a: Tensor, q: Tensor, scales: Tensor, zeros: Tensor, copies: int) -> Calls:
    """Returns calls of PyTorch's int4 kernel, whose weight is `(q - 8) * scale + offset`."""
    scales_and_offsets = torch.stack([scales, ((8 - zeros.float()) * scales).bfloat16()], -1)

    @functools.cache
    def weights() -> list[Tensor]:  # At the first call, where a refusal costs only this baseline.
        pairs = (q.T[:, ::2] << 4 | q.T[:, 1::2]).contiguous()
        return rotated(torch._convert_weight_to_int4pack(pairs, _TINYGEMM_K_TILES), copies)

    def call(index: int) -> Tensor:
        return torch._weight_int4pack_mm(a, weights()[index], BLOCK, scales_and_offsets)

    return [partial(call, index) for index in range(copies)]


INT8 = Suite(
    "int8",
    "scaled_mm in int8 against a compiled torch._int_mm with its scales",
    [
        Target("symmetric", [Int8(m, *MLP) for m in MLP_ROWS[1:]], 1.4),
        Target("with zero points", [Int8(m, *MLP, True) for m in MLP_ROWS[1:]]),
        Target("M = 1, over a bare read", [Int8(1, *MLP), Int8(1, *MLP, True)], versus=FLOOR),
    ],
    [Int8(m, *MLP, zero_points) for zero_points in (False, True) for m in MLP_ROWS],
)

_EXPERTS = [BlockwiseExperts(*shape, n) for shape in (grouped.QWEN_UP, grouped.DEEPSEEK) for n in grouped.TOKENS]
BLOCKWISE = Suite(
    "blockwise",
    "Blockwise FP8 against torch._scaled_mm, and against our rowwise kernels",
    [
        Target("scaled_mm at M = 1, over a bare read", [Blockwise(1, *MLP)], versus=FLOOR),
        Target("scaled_mm", [Blockwise(m, *MLP) for m in MLP_ROWS[1:]], 1.05),
        Target("dual_mm, over ours rowwise", [BlockwiseDual(m, *MLP) for m in MLP_ROWS], versus="rowwise"),
        Target("grouped_mm, over ours rowwise", _EXPERTS, versus="rowwise"),
        Target("grouped_mm in decode, over DeepGEMM", [x for x in _EXPERTS if x.tokens <= 128], 1.05, DEEPGEMM),
        Target("grouped_mm in a prefill, over DeepGEMM", [x for x in _EXPERTS if x.tokens > 128], 1.05, DEEPGEMM),
    ],
)
MIXED = Suite(
    "mixed",
    "mixed_mm against the faster of tinygemm and cuBLAS in bf16",
    [
        Target(f"int4, groups of {BLOCK}", [Mixed(m, *MLP, 4) for m in MLP_ROWS], 1.35),
        Target("int8, a scale for each column", [Mixed(m, *MLP, 8) for m in MLP_ROWS]),
    ],
)
