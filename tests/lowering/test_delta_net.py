"""The step of a gated delta-net becomes one call, and steps that only look like it do not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops.hf.generation.recurrence import _conv1d
from cutlass_ops.lowering import capturable
from tests.delta_net import STATES, check_steps, plain_step, step_inputs
from tests.hf.generating import assert_same, inputs, optimized_pair
from tests.lowering.helpers import KERNEL_CALL, routed, why_unfused, without_codegen, wrapper_lines

ROUTED = ("gated_delta_step", "convolution", "gates", "state update", "gated norm")


def compiled_steps(given, fn=plain_step, check=False):
    with cutlass_ops.record(check=check) as report, without_codegen(), torch.no_grad():
        check_steps(given, run=torch.compile(fn, backend="cutlass_ops", fullgraph=True))
    return report


def passed(fn, **sizes):
    """The report of the pass on it."""
    with cutlass_ops.record() as report, without_codegen():
        torch.compile(fn, backend="cutlass_ops", fullgraph=True)(**step_inputs(**sizes))
    return report


@pytest.mark.parametrize(
    "sizes, options",
    [
        (dict(batch=1, heads=(1, 1), taps=2), {}),
        (dict(batch=4, heads=(4, 4), sizes=(4, 4), bias=True), dict(scale=0.3, eps=0.25, qk_eps=2.0)),
    ],
)
def test_step(sizes, options):
    assert routed(compiled_steps(step_inputs(**sizes) | options)) == [ROUTED]


def test_a_convolution_that_is_written_out():
    assert routed(compiled_steps(step_inputs(bias=True), partial(plain_step, convolved=_conv1d))) == [ROUTED]


@pytest.mark.gpu
@pytest.mark.hopper
def test_step_in_a_cuda_graph(cuda, monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_KERNELS")
    given = step_inputs(cuda)
    for name in STATES:
        torch._dynamo.mark_static_address(given[name])
    compiled = torch.compile(plain_step, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True)

    with cutlass_ops.record() as report, torch.no_grad():
        check_steps(given, steps=4, run=compiled)

    assert routed(report) == [ROUTED] and report.rewrites[0].kernel.startswith("portable")


def test_the_check_does_not_run_stock_on_a_state_that_has_moved_on():
    report = compiled_steps(step_inputs(), check=True)

    assert [check.why_unchecked for check in report.checked] == [
        "the call overwrites the state that stock would start from"
    ]


# By the step that changes: the change, and words of the reason.
LOOK_ALIKES = {
    "kept_inputs": (lambda x: x[..., :-1], "one short convolution"),
    "last_output": (lambda x: x[..., 0], "one short convolution"),
    "pieces": (lambda pieces: (pieces[1], pieces[0], pieces[2]), "one short convolution"),
    "spread": (lambda x, count: x.repeat(1, count, 1), "one short convolution"),
    "speed": (partial(F.softplus, threshold=1), "the decay, beta"),
    "rate": (lambda x: 2 * x, "the decay, beta"),
    "read": (lambda kept, new: kept, "not read by a query"),
    "mean": (lambda x: x.mean(1, keepdim=True), "not read by a query"),
    "opened": (torch.sigmoid, "not read by a query"),
    "returned": (lambda result, answer: (result, answer), "something else reads"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay(name):
    """The sizes are equal, so that none tells the dimensions apart."""
    change, words = LOOK_ALIKES[name]

    report = passed(partial(plain_step, **{name: change}), batch=4, sizes=(4, 4))

    assert not report.rewrites and words in why_unfused(report, "delta_net")


def test_a_reader_of_the_old_state_keeps_it():
    report = passed(lambda **given: (given["state"] + 1, plain_step(**given)))

    assert not report.rewrites and "something else reads" in why_unfused(report, "delta_net")


def test_switch(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "delta_net")

    report = passed(plain_step)

    assert not report.rewrites and why_unfused(report, "delta_net") == "CUTLASS_OPS_DISABLE names delta_net"


def test_on_an_h100_it_is_one_launch_and_copies_no_state(default_route):
    report = cutlass_ops.explain(plain_step, **step_inputs(), target="sm90")

    launches = [line for line in wrapper_lines(report) if any(x in line for x in (".run(", "extern_kernels.", "aten."))]
    assert len(launches) == 1 and launches[0].startswith(f"{KERNEL_CALL}gated_delta_step(")


def generate_and_check(kind, device, monkeypatch, paddings):
    """Only the delta-net's steps are compiled. The other graphs run op by op, for speed."""
    backend = capturable.backend

    def only_steps(module, given):
        is_step = "softplus" in module.code and "_delta_rule" not in module.code
        return backend(module, given) if is_step else module

    monkeypatch.setattr(capturable, "backend", only_steps)
    sizes = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32, linear_value_head_dim=16)
    sizes |= (
        {"mlp_only_layers": [0, 1], "layer_types": ["linear_attention", "full_attention"]}
        if kind == "qwen3_next"
        else {}
    )

    with cutlass_ops.record() as report:
        model, stock = optimized_pair(kind, device, **sizes)
        for padding in paddings:
            assert_same(model, stock, inputs(device, padding=padding))

    assert routed(report).count(ROUTED) == report.graphs == 2  # for one sequence, and for more
    return report


@pytest.mark.fused_layer
def test_optimize(monkeypatch):
    with without_codegen():
        generate_and_check("qwen3_next", "cpu", monkeypatch, [(0, 3)])


@pytest.mark.gpu
@pytest.mark.hopper
def test_optimize_on_our_kernel(cuda, monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_KERNELS")

    report = generate_and_check("qwen3_5_text", cuda, monkeypatch, [(0, 3), (0,)])

    assert all(call.kernel.startswith("portable") for call in report.rewrites if call.op == ROUTED[0])
