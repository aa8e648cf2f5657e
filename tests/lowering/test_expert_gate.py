"""gpt-oss's experts, and the gates that look like theirs."""

import re

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.expert_helpers import (
    GPT_OSS_GATE,
    G,
    GptOssLayer,
    assert_near,
    exact,
    folded,
    operands,
    randn,
    rewrite_and_run,
)
from tests.lowering.helpers import KERNEL_CALL, wrapper_lines

both_forms = pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])


def swish(x, alpha=1.702):
    return x * torch.sigmoid(x * alpha)


def gpt_oss_gate(
    both, sides=lambda x: (x[:, ::2], x[:, 1::2]), top=(None, 7.0), span=(-7.0, 7.0), act=swish, shift=lambda x: x + 1
):
    gate, up = sides(both)
    return shift(up.clamp(*span) if span else up) * act(gate.clamp(*top) if top else gate)


def run_gate(gate):
    def layer(a, b, offs):
        return gate(torch._grouped_mm(a, b, offs))

    args = operands()
    result, report = rewrite_and_run(layer, *args)
    return result, exact(layer, *args), folded(report)


def without(*names):
    return tuple(name for name in GPT_OSS_GATE if name not in names)


GATES = {
    "gpt-oss": ({}, GPT_OSS_GATE),
    "other numbers": (
        dict(top=(None, 3), span=(-3, 3), act=lambda x: swish(x, 0.3), shift=lambda x: -2.5 + x),
        GPT_OSS_GATE,
    ),
    "a division": (dict(act=lambda x: x / (1 + torch.exp(-0.5 * x))), GPT_OSS_GATE),
    "halves": (dict(sides=lambda x: x.chunk(2, -1)), without("interleaved")),
    "no clamps": (dict(top=None, span=None), without("gate limit")),
    "silu": (dict(act=F.silu), without("gate alpha")),
    "no offset": (dict(shift=lambda x: x), without("up offset")),
    "gelu": (dict(act=F.gelu), ("gelu gate", *without("silu gate", "gate alpha"))),
}


@pytest.mark.parametrize("name", GATES)
def test_gate_is_folded(name):
    options, names = GATES[name]
    result, expected, calls = run_gate(lambda both: gpt_oss_gate(both, **options))

    assert calls == [names]
    assert_near(result, expected)


LOOK_ALIKES = {
    "the odd columns are the gate": dict(sides=lambda x: (x[:, 1::2], x[:, ::2])),
    "the even columns twice": dict(sides=lambda x: (x[:, ::2], x[:, 0:-1:2])),
    "the even columns and a half": dict(sides=lambda x: (x[:, ::2], x[:, x.shape[1] // 2 :])),
    "every other row": dict(sides=lambda x: (x[::2], x[1::2])),
    "every fourth column": dict(sides=lambda x: (x[:, ::4], x[:, 1::4])),
    "the gate is clamped both ways": dict(top=(-7.0, 7.0)),
    "the gate is not clamped": dict(top=None),
    "up is clamped one way": dict(span=(None, 7.0)),
    "up is not clamped": dict(span=None),
    "two limits": dict(span=(-6.0, 6.0)),
    "a lopsided range": dict(span=(-6.0, 7.0)),
    "a negative limit": dict(top=(None, -2.0), span=(2.0, -2.0)),
    "the offset comes before the clamp": dict(span=None, shift=lambda x: (x + 1).clamp(-7.0, 7.0)),
    "the offset is multiplied": dict(shift=lambda x: x.add(1, alpha=2)),
    "up is negated": dict(shift=lambda x: 1 - x),
    "alpha scales both factors": dict(act=lambda x: F.silu(1.702 * x)),
    "the sigmoid is shifted": dict(act=lambda x: x * torch.sigmoid(1.702 * x + 1)),
    "the sigmoid alone": dict(act=lambda x: torch.sigmoid(1.702 * x)),
    "the clamp comes after the activation": dict(top=None, act=lambda x: swish(x).clamp(max=7.0)),
    "up is read again": dict(shift=lambda x: (x + 1) * x),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_stays(name):
    result, expected, calls = run_gate(lambda both: gpt_oss_gate(both, **LOOK_ALIKES[name]))

    assert calls == [()]
    assert_near(result, expected, roundings=4)


def test_a_limit_in_a_tensor_stays():
    limit = torch.tensor(7.0)
    assert run_gate(lambda both: gpt_oss_gate(both, top=(None, limit), span=(-limit, limit)))[2] == [()]


def test_a_clamped_gate_that_is_returned_stays():
    def gate(both):
        clamped = both[:, ::2].clamp(max=7.0)
        return swish(clamped) * (both[:, 1::2].clamp(-7.0, 7.0) + 1), clamped

    assert run_gate(gate)[2] == [()]


@both_forms
@pytest.mark.parametrize("tokens", [1, 5])
def test_transformers_experts_are_two_calls(implementation, tokens):
    layer = GptOssLayer(implementation)
    args = layer.inputs(tokens)

    result, report = rewrite_and_run(layer, *args)

    gate_up, down = folded(report)
    assert {"gather", "bias", *GPT_OSS_GATE} <= set(gate_up)
    assert "bias" in down and "gather" not in down
    assert not re.search(r"aten\.(_grouped_mm|bmm|sort|histc|sigmoid)\.", report.after)
    assert_near(result, layer.in_float64(*args), roundings=4)


@both_forms
def test_any_number_of_tokens(implementation):
    layer = GptOssLayer(implementation)
    args = layer.inputs(5)
    for tensor in args:
        torch._dynamo.mark_dynamic(tensor, 0)

    result, report = rewrite_and_run(layer, *args, dynamic=None)

    assert set(GPT_OSS_GATE) <= set(folded(report)[0])
    assert_near(result, layer.in_float64(*args), roundings=4)


@both_forms
def test_weights_and_biases_are_read_where_they_are(implementation):
    layer = GptOssLayer(implementation)

    report = cutlass_ops.explain(layer, *layer.inputs(2), target="sm90")

    launches = [line for line in wrapper_lines(report) if re.search(r"\.run\(|extern_kernels\.|aten\.", line)]
    # The router's choice, the sort, the two matmuls, and the sum.
    assert [line.startswith(KERNEL_CALL) for line in launches] == [False, False, True, True, False]
    assert all(re.search(r" b=arg\d+_1.* bias=arg\d+_1", line) for line in launches[2:4])
    assert "interleaved=True, gate_limit=7.0, gate_alpha=1.702, up_offset=1.0" in launches[2]


def test_masked_rows_stay_zero():
    def layer(x, w, bias, ids):
        sorted_ids, _ = ids.clamp(min=0).sort()
        offs = torch.histc(sorted_ids.float(), bins=G, min=0, max=G - 1).cumsum(0, dtype=torch.int32)
        both = torch._grouped_mm(x, w, offs) + bias[sorted_ids.clamp(max=G - 1)]
        return gpt_oss_gate(both.masked_fill((sorted_ids >= G)[:, None], 0))

    x, w, _ = operands(m=8)
    args = x, w, randn(G, w.shape[2]), torch.tensor([G, 3, 0, 3, G + 1, 1, 0, 2])
    result, report = rewrite_and_run(layer, *args)

    assert folded(report) == [("bias", "sentinel mask", *GPT_OSS_GATE)]
    assert not result[-2:].any()
    assert_near(result, exact(layer, *args))
