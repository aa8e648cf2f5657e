"""Random chains of steps after a matmul go through the pass, and are compared with the same chain run eagerly.

The steps are those of `test_epilogue`: what can be folded, and what only looks like it.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.helpers import BF16, E4M3, FP16, FP32, FP32_STEPS, INT8, Expected, assert_matches
from tests.layer import on
from tests.lowering.conftest import fresh_compiler  # noqa: F401
from tests.lowering.helpers import compile_and_run, eager, in_float64, linear, run_pass
from tests.lowering.test_epilogue import FOLDED, LOOK_ALIKES, SIZE, operands
from tests.property import draws

GRAPHS = max(12, draws.CASES // 200)  # On a GPU nearly each one compiles a kernel.
THROUGH_INDUCTOR = 2  # The others are run node by node, as the pass leaves them.

STEPS = {name: step for name, (step, _) in (FOLDED | LOOK_ALIKES).items()} | {
    "to bf16": lambda y, t: y.to(BF16),
    "to fp16": lambda y, t: y.to(FP16),
    "to fp32": lambda y, t: y.to(FP32),
    "times a number": lambda y, t: y * 0.5,
    "plus a number": lambda y, t: y + 1.5,
    "divided by a column": lambda y, t: y / (t.column.abs() + 1),
    "gated by another matmul": lambda y, t: F.silu(y) * (t.x @ t.other.t()),
    "plus another matmul": lambda y, t: y + t.x @ t.other.t(),
}
IN_ORDER = [  # Most chains begin as a real epilogue does, or little would ever be folded.
    ("row scale", "column scale", "one scale", "outer product"),
    ("bias", "bf16 bias"),
    ("relu", "silu", "gelu", "gelu_tanh", "silu spelled out", "gelu_tanh spelled out", "gated by another matmul"),
    ("residual", "a value a row is no bias", "plus another matmul"),
]


def _int8(t, out):
    product = torch._int_mm(t.int8_x, t.int8_w.t())
    return (product * t.scale_x * t.scale_w.t()).to(out)


HEADS = {
    "fp8": lambda t, out: linear(t.fp8_x, t.fp8_w, t.scale_x, t.scale_w, out),
    "fp8 with one scale": lambda t, out: linear(t.fp8_x, t.fp8_w, t.scale, t.scale, out),
    "int8": _int8,
    "mm": lambda t, out: t.x @ t.w.t(),
    "addmm": lambda t, out: F.linear(t.x, t.w, t.bias),
}


class Graph:
    def __init__(self, index):
        rng = draws.stream("graph", index)
        torch.manual_seed(rng.randrange(2**20))
        self.index, self.head = index, draws.Dealer("graph", index)("head", *HEADS)
        self.m = 2 * SIZE if self.head == "int8" else rng.choice((SIZE, SIZE, SIZE, 1, 7, 130))
        self.k, self.half = 16 * rng.randint(2, 8), rng.choice((BF16, FP16))
        self.out, self.extras = rng.choice((FP32, FP32, self.half)), rng.choice((FP32, FP32, self.half))
        self.tensors, self.steps = self._tensors(), []
        wanted = [rng.choice(names) for names in IN_ORDER if rng.random() < 0.6]
        for _ in range(rng.randint(1, 3)):
            wanted.insert(rng.randint(0, len(wanted)), rng.choice(list(STEPS)))
        for name in wanted:
            self.steps.append(name)
            try:
                eager(self.run, self.operands())
            except RuntimeError:  # The step does not fit this shape.
                self.steps.pop()

    def _tensors(self):
        """The products are sums of small integers, so the only roundings are those that the graph spells out."""
        x, w, other = (torch.randint(-1, 2, (rows, self.k)).float() for rows in (self.m, SIZE, SIZE))
        extras = {name: x.to(self.extras) if x.dtype == FP32 else x for name, x in vars(operands(self.m)).items()}
        return extras | dict(
            x=x.to(self.half), w=(w / 4).to(self.half), other=(other / 4).to(self.half),
            bias=torch.randn(SIZE).to(self.half), fp8_x=x.to(E4M3), fp8_w=w.to(E4M3), int8_x=x.to(INT8),
            int8_w=w.to(INT8), scale=torch.tensor(0.45), scale_x=torch.rand(self.m, 1) / 4 + 0.3,
            scale_w=torch.rand(SIZE, 1) / 4 + 0.3,
        )  # fmt: skip

    def __str__(self):
        fields = {name: value for name, value in vars(self).items() if name != "tensors"}
        return f"CUTLASS_OPS_PROPERTY_SEED={draws.SEED}: Graph({self.index}), {fields}"

    def operands(self, device="cpu"):
        return SimpleNamespace(**on(device, self.tensors))

    def run(self, t):
        y, others = HEADS[self.head](t, self.out), []
        for name in self.steps:
            y = STEPS[name](y, t)
            if isinstance(y, tuple):
                y, others = y[0], [*others, y[1]]
        return y, *others

    def expected(self):
        """In float64. Each step may round a few times, in the coarsest dtype so far, and passes on earlier errors."""
        t = self.operands()
        y = eager(HEADS[self.head], t, self.out)
        value = in_float64(lambda tensors: HEADS[self.head](SimpleNamespace(**tensors), self.out), self.tensors)
        eps = max(torch.finfo(dtype).eps for dtype in (y.dtype, self.extras))
        reached, others = Expected(value, 2 * eps * value.abs()), []
        for name in self.steps:
            y = tree_leaves(STEPS[name](y, t))[0]
            eps = max(eps, torch.finfo(y.dtype).eps, torch.finfo(self.half).eps * ("matmul" in name))
            reach = reached.slack + eps * reached.value.abs()
            exact, *moved = (self._exactly(name, reached.value + share * reach) for share in (0, -1, -0.5, 0.5, 1))
            results, approximated = [], FP32_STEPS * (1 + reached.value.abs().max())  # by an activation's formula
            for value, *near in zip(exact, *moved, strict=True):
                passed_on = (torch.stack(near) - value).abs().amax(0)
                results.append(Expected(value, passed_on + 2 * eps * (1 + value.abs()) + approximated))
            reached, others = results[0], others + results[1:]
        return reached, *others

    def _exactly(self, name, y):
        return tree_leaves(in_float64(lambda y, tensors: STEPS[name](y, SimpleNamespace(**tensors)), y, self.tensors))


@pytest.mark.parametrize("index", range(GRAPHS))
def test_graph(fresh_compiler, device, index, record_property):  # noqa: F811
    graph = Graph(index)
    print(graph)
    record_property("cases_run", (f"epilogue graphs on {device}", 1))

    with torch._inductor.config.patch(compile_threads=1):
        run = compile_and_run if index < THROUGH_INDUCTOR else run_pass
        results, report = run(graph.run, graph.operands(device))

    assert report.rewrites, [call.reason for call in report.skipped]
    for result, stock, expected in zip(results, eager(graph.run, graph.operands()), graph.expected(), strict=True):
        assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
        assert result.stride() == stock.stride() or 1 in stock.shape
        assert_matches(stock, expected, "eager")
        assert_matches(result.cpu(), expected)
