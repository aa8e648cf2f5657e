"""A planned call may have several results, and may write to an argument."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.lowering.lowerings.extern import PLANNED, Lowering, call_kernel
from cutlass_ops.ops.operator import OPERATORS, Call, Operator, Output
from cutlass_ops.ops.schema import Mutated
from tests.helpers import attention_inputs, same_bits
from tests.lowering.helpers import KERNEL_CALL


@dataclass
class Append(Call):
    x: Tensor
    cache: Mutated

    name = "_test_append"

    def check(self):
        return [Output(self.x.shape, self.x.dtype)]

    def reference(self, out):
        self.cache.copy_(self.x)
        out.copy_(-self.x)


@pytest.fixture(scope="module")
def append():
    operator = Operator(Append)
    del OPERATORS[Append.name]
    Lowering(operator, lambda given: call_kernel(operator, given), dict).register()
    with mock.patch.object(dispatch, "kernel_for", lambda op, device: None):
        yield operator


@pytest.mark.parametrize("op", ["quantize", "decode_attention"])
def test_every_result_is_a_buffer_of_inductors(device, op):
    inputs = (
        {"x": torch.randn(3, 256, device=device)} if op == "quantize" else attention_inputs(device, return_lse=True)
    )

    def call(inputs):
        first, second = getattr(cutlass_ops, op)(**inputs)
        return first, second * 2

    torch.compiler.reset()
    results, (code,) = run_and_get_code(torch.compile(call, backend="cutlass_ops", fullgraph=True), inputs)

    assert f"{KERNEL_CALL}{op}(" in code and "more_outs=[buf" in code
    assert same_bits(results, call(inputs))


def test_readers_of_a_written_argument_keep_their_order(append):
    def step(x, cache):
        before = cache + 1
        out = append.overload(x, cache)
        return before, out, cache * 2

    x, cache = torch.ones(8), torch.full((8,), 5.0)
    graph = make_fx(step, tracing_mode="fake")(x, cache)
    for node in graph.graph.nodes:
        node.meta[PLANNED] = True
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with torch._inductor.config.patch(use_post_grad_passes=False, fx_graph_cache=False):
        compiled = compile_fx_inner(graph, fakes)

    assert [result[0].item() for result in compiled([x, cache])] == [6, -1, 2]
    assert cache.tolist() == [1] * 8


def test_an_eager_write_counts_for_autograd(append):
    weight, cache = torch.ones(8, requires_grad=True), torch.ones(8)
    loss = (weight * cache).sum()

    append(torch.zeros(8), cache)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
