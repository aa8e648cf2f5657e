"""FP8 with blockwise scales: `scaled_mm` against PyTorch's, `dual_mm` and `grouped_mm` against our rowwise ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import grouped, operands
from cutlass_ops.bench.cases import FLOOR, Suite, Target
from cutlass_ops.bench.contest import Calls, Contest, KernelCase, run_contests
from cutlass_ops.bench.dual import Dual
from cutlass_ops.bench.matmul import stock_scaled_mm
from cutlass_ops.bench.operands import BLOCK
from cutlass_ops.bench.rivals import deepgemm, inductor
from cutlass_ops.bench.rivals.entry import DEEPGEMM, MAX_AUTOTUNE, Adapter
from cutlass_ops.ops.scales import blockwise_product
from cutlass_ops.tuning.timing import rotated


@dataclass(frozen=True)
class Blockwise(KernelCase):
    m: int
    n: int
    k: int

    label = "blockwise"

    @property
    def has_rival(self) -> bool:
        return self.m % 4 == 0  # cuBLAS refuses other sizes.

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        tuned = {MAX_AUTOTUNE: inductor.max_autotune(stock_scaled_mm)} if self.has_rival else {}
        return tuned | {DEEPGEMM: deepgemm.scaled_mm}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        m, n, k = self.m, self.n, self.k
        a, b = operands.activations(m, k, "exact", device), operands.weight(k, n, "exact", device)
        # PyTorch takes both scales only column-major.
        scale_a = operands.scales((k // BLOCK, m), k, device).T
        scale_b = operands.scales((n // BLOCK, k // BLOCK), k, device).T
        inputs = [(a, weight, scale_a, scale_b) for weight in rotated(b, copies(b.nbytes))]
        stock = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        return Contest(
            ours=[partial(cutlass_ops.scaled_mm, *each) for each in inputs],
            rivals={"torch": [partial(stock, *each) for each in inputs]} if self.has_rival else {},
            expected=partial(blockwise_product, *inputs[0]),
            tolerance=operands.tolerance("exact", k),
            floor_bytes=operands.floor_bytes(a, b.nbytes, n),
        )


@dataclass(frozen=True)
class BlockwiseDual(Dual):
    mode: str = "exact"

    label = "blockwise_dual"

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        return _in_blocks(super().contest(device, copies), self.k)


@dataclass(frozen=True)
class BlockwiseExperts(grouped.Experts):
    mode: str = "exact"

    label = "blockwise_grouped"

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {DEEPGEMM: deepgemm.grouped_mm}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        return _in_blocks(super().contest(device, copies), self.k)


def _in_blocks(rowwise: Contest, k: int) -> Contest:
    """Poses a rowwise problem in blocks too, with the same answer: along K, the two scales vary inversely."""
    given: dict[str, Tensor] = {name: x for name, x in rowwise.ours[0].keywords.items() if name.startswith("scale_")}
    factors = 2.0 ** torch.randint(-2, 3, (k // BLOCK,), device=given["scale_a"].device)
    blocks = {"scale_a": given.pop("scale_a").reshape(-1, 1) * factors}
    for name, scale in given.items():
        by_block = scale.unflatten(-1, (-1, BLOCK))
        shared = by_block[..., 0].clone()
        by_block.copy_(shared[..., None])  # In place, so that the rowwise calls and the reference see it.
        is_stacked = name == "scale_b"
        blocks[name] = (shared[:, None] if is_stacked else shared) / factors[:, None]
    ours: Calls = [partial(call, **blocks) for call in rowwise.ours]
    return Contest(ours, {}, rowwise.expected, rowwise.tolerance, rowwise.floor_bytes, {"rowwise": rowwise.ours})


DENSE = [Blockwise(m, *operands.MLP) for m in operands.MLP_ROWS]
DUAL = [BlockwiseDual(m, *operands.MLP) for m in operands.MLP_ROWS]
GROUPED = [
    BlockwiseExperts(*shape, tokens)
    for shape in (grouped.QWEN_UP, grouped.DEEPSEEK)
    for tokens in grouped.DECODE + grouped.PREFILL
]

SUITE = Suite(
    "blockwise",
    "Blockwise FP8 against torch._scaled_mm, and against our rowwise kernels",
    run_contests,
    [*DENSE, *DUAL, *GROUPED],
    [
        Target("scaled_mm", lambda case: case in DENSE and case.has_rival, 1.05),
        Target("scaled_mm at M = 1, over a bare read", lambda case: case in DENSE and not case.has_rival, versus=FLOOR),
        Target("dual_mm, over ours rowwise", DUAL.__contains__, versus="rowwise"),
        Target("grouped_mm, over ours rowwise", GROUPED.__contains__, versus="rowwise"),
    ],
)
