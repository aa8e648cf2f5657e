"""Sizes at which arithmetic is the limit: the projections of twelve models, at ragged numbers of rows.

The kernels' rules may be fitted to the first six models. The others are held out, and the goals are theirs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench.baselines import DEEPGEMM, HUMMING, compiled, like
from cutlass_ops.bench.cases import Case, Suite, Target
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import Problem
from cutlass_ops.bench.suites.formats import Blockwise, Mixed
from cutlass_ops.bench.suites.matmul import Gemm, Matmul


class Widths(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int = 128

    def projections(self) -> list[tuple[int, int]]:
        """Returns N and K of q, k and v together, of o, of the gate and up together, and of down."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        hidden, mlp = self.hidden, self.mlp
        return [(queries + 2 * keys, hidden), (hidden, queries), (2 * mlp, hidden), (hidden, mlp)]


FITTED = {
    "Llama-3.1-8B": Widths(4096, 14336, 32, 8),
    "Llama-3.2-3B": Widths(3072, 8192, 24, 8),
    "Qwen2.5-7B": Widths(3584, 18944, 28, 4),
    "Qwen3-32B": Widths(5120, 25600, 64, 8),
    "Gemma-2-9B": Widths(3584, 14336, 16, 8, 256),
    "Gemma-3-12B": Widths(3840, 15360, 16, 8, 256),
}
HELD_OUT = {
    "Llama-3.3-70B": Widths(8192, 28672, 64, 8),
    "Qwen2.5-14B": Widths(5120, 13824, 40, 8),
    "Qwen3-4B": Widths(2560, 9728, 32, 8),
    "Gemma-3-27B": Widths(5376, 21504, 32, 16),
    "Phi-4": Widths(5120, 17920, 40, 10),
    "Mistral-Small-24B": Widths(5120, 32768, 32, 8),
}
_MANY_ROWS, _EPILOGUES = (1100, 5000, 3000), ("bias", "gelu", "residual")


@dataclass(frozen=True)
class Linear(Gemm):
    """A bf16 matmul with a bias, with a bias and a GELU, or with a residual."""

    epilogue: str

    label = "linear"

    def problem(self, make: Inputs) -> Problem:
        m, n, k = self.m, self.n, self.k
        a, b = make.activations(m, k, "bf16"), make.weight(k, n, "bf16")
        terms = {"residual": make.around(1, m, n)} if self.epilogue == "residual" else {"bias": make.around(1, n)}
        activation = "gelu_tanh" if self.epilogue == "gelu" else None
        mm = partial(cutlass_ops.mm, activation=activation, **{name: x.bfloat16() for name, x in terms.items()})
        ours = [partial(mm, a, each) for (each,) in make.rotation(b)]
        problem = self.product(ours, {"compiled": like(ours, compiled(_linear))}, "bf16")
        exact = {name: mm.keywords[name].float() for name in terms}
        problem.expected = lambda: _linear(a.float(), b.float(), activation, **exact)
        return problem


def _linear(
    a: Tensor, b: Tensor, activation: str | None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    out = F.linear(a, b.T, bias)
    out = F.gelu(out, approximate="tanh") if activation else out
    return out if residual is None else out + residual


def shapes(models: dict[str, Widths], rows: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns M, N and K of each projection. They take the numbers of rows in turn."""
    weights = [weight for model in models.values() for weight in model.projections()]
    return list(dict.fromkeys((m, *weight) for m, weight in zip(itertools.cycle(rows), weights)))


def _rowwise(models: dict[str, Widths]) -> list[Case]:
    return [Matmul(*shape, accum) for shape in shapes(models, _MANY_ROWS) for accum in ("fast", "exact")]


def _middling(models: dict[str, Widths]) -> list[Case]:
    return [Matmul(*shape, accum) for shape, accum in zip(shapes(models, [700]), itertools.cycle(("fast", "exact")))]


def _blockwise(models: dict[str, Widths]) -> list[Case]:
    return [Blockwise(*shape) for shape in shapes(models, [4096])]


def _int4(models: dict[str, Widths]) -> list[Case]:
    return [Mixed(*shape, 4) for shape in shapes(models, (256, 700, 3000))]


def _bf16(models: dict[str, Widths]) -> list[Case]:
    return [Linear(*shape, _EPILOGUES[i // 3 % 3]) for i, shape in enumerate(shapes(models, _MANY_ROWS))]


def _targets(
    label: str,
    cases: Callable[[dict[str, Widths]], list[Case]],
    mean: float | None,
    worst: float | None,
    versus: str | None = None,
) -> Iterator[Target]:
    yield Target(f"{label}, fitted", cases(FITTED), versus=versus)
    yield Target(f"{label}, fitted, the worst", cases(FITTED), worst, versus, is_worst=True)
    yield Target(f"{label}, held out", cases(HELD_OUT), mean, versus)
    yield Target(f"{label}, held out, the worst", cases(HELD_OUT), worst, versus, is_worst=True)


SUITE = Suite(
    "large",
    "The projections of twelve models, with hundreds or thousands of rows",
    [
        *_targets("rowwise FP8, M ≥ 1024", _rowwise, 1.05, 0.98),
        *_targets("rowwise FP8, M = 700", _middling, None, 0.97),
        *_targets("blockwise FP8 over DeepGEMM", _blockwise, 1.0, None, DEEPGEMM),
        *_targets("int4 over Humming", _int4, 1.05, 0.95, HUMMING),
        *_targets("bf16 with an epilogue", _bf16, 1.05, 0.97),
    ],
)
