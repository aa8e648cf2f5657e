"""`explain`, `record` and the report."""

import copy
import inspect
import random

import numpy
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import named_target
from tests.lowering.helpers import (
    BF16,
    KERNEL_CALL,
    assert_close_fp32,
    compile_and_run,
    eager,
    linear,
    matmul_inputs,
)


def block(args, q):
    gate = F.silu(linear(*args, BF16))
    return gate, F.scaled_dot_product_attention(q, q, q)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{inspect.getsourcefile(fn)}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_report():
    report = cutlass_ops.explain(block, matmul_inputs(), torch.randn(1, 2, 4, 8))

    (routed,), (skipped,) = report.rewrites, report.skipped
    assert routed.shapes == {"a": (8, 64), "b": (64, 32), "scale_a": (8, 1), "scale_b": (1, 32)}
    assert (routed.op, routed.folded, routed.kernel) == ("scaled_mm", ("silu",), "reference")
    assert routed.source == line_of(linear, "torch._scaled_mm")
    assert skipped.source == line_of(block, "scaled_dot_product_attention")
    assert skipped.shapes["query"] == (1, 2, 4, 8)
    assert "cutlass_ops.scaled_mm" in report.after and "cutlass_ops.scaled_mm" not in report.before
    assert KERNEL_CALL in report.code
    for text in ("1 routed, 1 left to stock, in 1 graph", "a[8, 64] b[64, 32]", "silu", "helpers.py:", skipped.reason):
        assert text in str(report)


def test_equal_calls_print_as_one_row():
    report = cutlass_ops.explain(lambda layers: [linear(*args) for args in layers], [matmul_inputs() for _ in range(3)])

    assert len(report.rewrites) == 3
    assert [line.split()[0] for line in str(report).splitlines() if "scaled_mm" in line] == ["3"]


def test_explain_and_record_agree():
    args = matmul_inputs(), torch.randn(1, 2, 4, 8)

    explained, (_, recorded) = cutlass_ops.explain(block, *args), compile_and_run(block, *args)

    assert (explained.rewrites, explained.skipped) == (recorded.rewrites, recorded.skipped)


def test_empty_report_says_why():
    with cutlass_ops.record() as report:
        torch.compile(lambda x: x.t())(torch.ones(2, 3))

    assert (report.graphs, report.code) == (0, "")
    assert "nothing was compiled" in str(report)


def test_nested_records():
    with cutlass_ops.record() as outer:
        _, inner = compile_and_run(linear, *matmul_inputs())
        torch.compile(lambda *args: linear(*args).relu(), backend="cutlass_ops")(*matmul_inputs())

    assert (len(inner.rewrites), len(outer.rewrites)) == (1, 2)
    assert outer.code.startswith(inner.code) and outer.code != inner.code


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_target_needs_no_gpu(device):
    args, q = matmul_inputs(device=device), torch.randn(1, 2, 4, 64, dtype=BF16, device=device)

    report = cutlass_ops.explain(lambda *args: [x.abs() for x in block(*args)], args, q, target="sm90")

    target = named_target("sm90")
    kernels = {call.op: call.kernel for call in report.rewrites}
    assert kernels == {
        "scaled_mm": dispatch.ask("scaled_mm", target, "describe", dict(m=8, n=32, k=64)),
        "decode_attention": dispatch.kernel_module("decode_attention", target).describe(target, 2, 2, 4, 64),
    }
    assert "empty_strided_cuda(" in report.code and "@triton.jit" in report.code


def test_target_with_a_gradient(default_route):
    q = torch.randn(1, 2, 4, 64, dtype=BF16, requires_grad=True)

    report = cutlass_ops.explain(F.scaled_dot_product_attention, q, q, q, target="sm90")

    forward, backward = report.skipped
    assert "a gradient is needed" in forward.reason and "backward" in backward.reason
    assert backward.flops == 2.5 * forward.flops
    assert report.graphs == 2


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="target is 'sm9'"):
        cutlass_ops.explain(linear, *matmul_inputs(), target="sm9")
    with pytest.raises(TypeError, match="fn is of type int"):
        cutlass_ops.explain(3)


def test_graphs_after_a_break_see_real_values():
    def layer(args):
        first = linear(*args)
        if first.abs().sum().item() > 0:
            return first + F.gelu(linear(*args))
        return None

    report = cutlass_ops.explain(layer, matmul_inputs())

    assert [call.folded for call in report.rewrites] == [(), ("gelu", "residual")]


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(32)
        self.cache = torch.nn.Buffer(torch.zeros(4, 32))
        self.history = []
        self.calls = 0

    def forward(self, args, total):
        result = F.dropout(self.norm(linear(*args)))
        self.cache[1] = result[0].detach()
        self.history.append(result)
        self.calls += 1
        self.last = result
        self.accumulate(total, result.detach())
        return result

    @torch.compiler.disable
    def accumulate(self, total, result):
        total += result
        self.cache += 1


STATEFUL_MODEL = Stateful()


@pytest.mark.parametrize("reached_as", ["module", "method", "closure", "global", "training step"])
def test_explain_changes_no_state(reached_as):
    model = STATEFUL_MODEL if reached_as == "global" else Stateful()
    fn = {
        "module": model,
        "method": model.forward,
        "closure": lambda *args: model(*args),
        "global": lambda *args: STATEFUL_MODEL(*args),
        "training step": lambda *args: model(*args).sum().backward(),
    }[reached_as]
    args, total = matmul_inputs(), torch.zeros(8, 32)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    report = cutlass_ops.explain(fn, args, total)

    assert len(report.rewrites) == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.history, model.calls, hasattr(model, "last"), model.norm.weight.grad) == ([], 0, False, None)
    assert not total.any()
    assert torch.equal(torch.get_rng_state(), generator)


def step_by_data(layer):
    layer(torch.ones(2, 8)).sum().backward()
    layer.weight.data = layer.weight.data - 0.1 * layer.weight.grad


def step_by_optimizer(layer):
    layer(torch.ones(2, 8)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    layer.zero_grad()


TENSOR_CHANGES = {
    "new data": step_by_data,
    "a write through data": lambda layer: layer.weight.data.mul_(2),
    "an optimizer's step": step_by_optimizer,
    "a cast": lambda layer: layer.half(),
    "a cast, and no gradient": lambda layer: layer.double().zero_grad(),
    "frozen": lambda layer: layer.requires_grad_(False),
    "a new shape": lambda layer: layer.total.unsqueeze_(0).t_(),
    "a new size": lambda layer: layer.total.resize_(100).fill_(3),
    "a new storage": lambda layer: layer.total.set_(torch.ones(3)),
    "a history": lambda layer: layer.total.add_(layer.bias),
    "a hook": lambda layer: layer.weight.register_hook(torch.zeros_like),
    "an attribute": lambda layer: setattr(layer.weight, "is_tied", True),
}


@pytest.mark.parametrize("name", TENSOR_CHANGES)
def test_explain_leaves_each_tensor_as_it_was(name):
    def state():
        tensors = [*layer.parameters(), layer.total, layer.weight.grad]
        return [
            (x.tolist(), x.untyped_storage()._cdata, x.dtype, x.requires_grad, x.is_leaf, dict(vars(x)))
            for x in tensors
        ]

    layer = torch.nn.Linear(8, 8)
    layer.total, layer.weight.grad = torch.nn.Buffer(torch.zeros(8)), torch.ones(8, 8)
    loss, before = layer.weight.square().sum(), state()

    cutlass_ops.explain(TENSOR_CHANGES[name], layer)

    assert state() == before
    loss.backward()  # It saved the weight, and refuses one that was written since.
    assert torch.equal(layer.weight.grad, 1 + 2 * layer.weight)


STEPS_TAKEN = 0


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, loss, slotted, generator, array):
        global STEPS_TAKEN
        STEPS_TAKEN += 1
        Counting.calls += 1
        slotted.count += 1
        self.draw(loss, generator, array)

    @torch.compiler.disable
    def draw(self, loss, generator, array):
        array += random.random() + numpy.random.rand() + torch.rand((), generator=generator).item()
        loss.backward()
        torch.set_grad_enabled(False)


class Slotted:
    __slots__ = ("count",)


def test_explain_leaves_classes_globals_slots_and_generators_alone():
    def generators():
        return random.getstate(), numpy.random.get_state()[2], generator.get_state().tolist()

    weight, slotted, generator, array = torch.ones(2, requires_grad=True), Slotted(), torch.Generator(), numpy.zeros(2)
    slotted.count, before = 0, generators()

    cutlass_ops.explain(Counting(), weight.sum(), slotted, generator, array)

    assert (STEPS_TAKEN, Counting.calls, slotted.count, weight.grad, array.any()) == (0, 0, 0, None, False)
    assert generators() == before and torch.is_grad_enabled()


def test_explain_leaves_a_dict_whose_lookups_make_new_objects():
    class Factories(dict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

        def __iter__(self):
            return super().__iter__()

    table = Factories(relu=torch.nn.ReLU)
    cutlass_ops.explain(lambda x, table: x + 1, torch.ones(2), table)
    assert list(table.values()) == [torch.nn.ReLU]


def test_state_is_put_back_when_the_function_raises():
    def fails(x):
        x += 1
        torch._dynamo.graph_break()
        raise KeyError("the user's own")

    x = torch.zeros(3)
    with pytest.raises(KeyError, match="the user's own"):
        cutlass_ops.explain(fails, x)

    assert not x.any()


@pytest.mark.parametrize("compiled_by", ["function", "wrapper", "method"])
def test_explain_of_what_is_already_compiled(compiled_by):
    class Layer(torch.nn.Module):
        def forward(self, *args):
            return linear(*args)

    fn = Layer()
    if compiled_by == "method":
        fn.compile()
    else:
        fn = torch.compile(linear if compiled_by == "function" else fn)

    assert len(cutlass_ops.explain(fn, *matmul_inputs()).rewrites) == 1


def test_explain_does_not_disturb_compiled_code():
    compiled = torch.compile(linear, backend="cutlass_ops", fullgraph=True)
    compiled(*matmul_inputs())

    with torch._dynamo.config.patch(recompile_limit=2):
        for m in (3, 5):
            assert cutlass_ops.explain(linear, *matmul_inputs(m=m)).rewrites[0].shapes["a"] == (m, 64)
        with cutlass_ops.record() as report:
            args = matmul_inputs()
            assert_close_fp32(compiled(*args), eager(linear, *args))
            assert report.graphs == 0
            compiled(*args, BF16)

    assert report.rewrites[0].shapes["a"] == (8, 64)
