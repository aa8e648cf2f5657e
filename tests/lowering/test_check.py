"""The check mode: right rewrites pass, whatever roundings they drop, and the first wrong kernel is named."""

import dataclasses
import logging

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.select_algorithm import extern_kernels

import cutlass_ops
from cutlass_ops import MismatchError
from cutlass_ops.lowering import graph_pass
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.ops import decode_attention, mm, scaled_mm
from tests.lowering.expert_helpers import (
    batched_experts,
    layer_inputs,
    operands,
    rewrite_and_run,
    sorted_experts,
    with_router,
)
from tests.lowering.helpers import (
    BF16,
    FP8_LAYER,
    HEAD,
    half,
    left_padded_prompt,
    linear,
    matmul_inputs,
    quantize_rows,
    quantize_to_fp8,
    rms_norm,
    run_pass,
    tiny_model,
)
from tests.lowering.test_inspection import line_of


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CHECK", "1")


def agreed(report):
    """The ops that were checked. Every one must have run, and agreed."""
    assert all(check.runs and check.worst <= 1 and not check.why_unchecked for check in report.checked), report
    return [check.op for check in report.checked]


def plant(monkeypatch, module, fault):
    """On a CPU an op's reference is its kernel."""
    right = module.OPERATOR.call.reference
    monkeypatch.setattr(module.OPERATOR.call, "reference", lambda call, out: (right(call, out), out.copy_(fault(out))))


def plant_in_wrapper(monkeypatch, op, fault, calls=(0,)):
    """Spoils the output of these calls of a kernel, as compiled code makes them."""
    import cutlass_ops.lowering.lowerings  # noqa: F401  It registers the kernels.

    right, seen = getattr(extern_kernels, f"cutlass_ops_{op}"), []

    def wrong(*args, out, **kwargs):
        right(*args, out=out, **kwargs)
        if len(seen) in calls:
            out.copy_(fault(out))
        seen.append(op)

    monkeypatch.setattr(extern_kernels, f"cutlass_ops_{op}", wrong)


def three_layers(x, first, second, third):
    x = F.silu(x @ first.t())
    x = F.gelu(x @ second.t())
    return F.relu(x @ third.t())


def test_first_wrong_kernel_is_named_with_its_line(monkeypatch, device):
    args = [half(*shape).to(device) for shape in [(8, 64), (64, 64), (64, 64), (64, 64)]]
    assert agreed(cutlass_ops.check(three_layers, *args)) == ["mm"] * 3

    plant_in_wrapper(monkeypatch, "mm", lambda out: out * 1.1, calls=(1, 2))
    with pytest.raises(MismatchError) as raised:
        cutlass_ops.check(three_layers, *args)

    source = line_of(three_layers, "second.t()")
    assert raised.value.checked.source == source
    assert str(raised.value).startswith(f"mm (gelu) at {source} disagrees with stock: ")


def one_element(change):
    def fault(out):
        out = out.clone()
        out[-1, -1] = change(out[-1, -1])
        return out

    return fault


FAULTS = {
    "5% too large": lambda out: out * 1.05,
    "one element off": one_element(lambda x: x + 0.5),
    "one NaN": one_element(lambda x: torch.nan),
    "one infinity": one_element(lambda x: torch.inf),
    "last row unwritten": lambda out: torch.cat([out[:-1], torch.zeros_like(out[-1:])]),
    "columns shifted": lambda out: out.roll(1, 1),
}


def test_each_kind_of_fault_is_found(checking, monkeypatch):
    def layer(x, w, residual):
        return x @ w.t() + residual

    args = half(8, 256), half(512, 256), torch.randn(8, 512, dtype=BF16)
    args[2][:, 0] = 1000  # An outlier must not hide the rest of its row.
    assert agreed(run_pass(layer, *args)[1]) == ["mm"]

    for name, fault in FAULTS.items():
        with monkeypatch.context() as patch:
            plant(patch, mm, fault)
            with pytest.raises(MismatchError, match="values are off"):
                run_pass(layer, *args)
                pytest.fail(f"{name} passed")


def test_fp32_results_are_held_to_fp32(checking, monkeypatch):
    def layer(x, w, scale):
        return torch._scaled_mm(x, w.t(), scale, scale, out_dtype=torch.float32)

    args = *matmul_inputs()[:2], torch.tensor(0.5)
    assert agreed(run_pass(layer, *args)[1]) == ["scaled_mm"]

    plant(monkeypatch, scaled_mm, lambda out: out.bfloat16().float())
    with pytest.raises(MismatchError):
        run_pass(layer, *args)


def test_dropped_rounding_passes_where_the_residual_cancels_the_product(checking):
    x, w = half(8, 256), half(64, 256)

    result, report = run_pass(lambda x, w, residual: x @ w.t() + residual, x, w, -(x @ w.t()))

    assert result.any()  # Stock gives 0 everywhere.
    assert agreed(report) == ["mm"]


def test_quantization_passes_with_a_row_of_zeros(checking):
    def layer(x, weight, w, scale_w):
        q, scale = quantize_rows(rms_norm(x, weight))
        return linear(q, w, scale, scale_w, BF16)

    x = half(8, 64)
    x[3] = 0

    assert agreed(run_pass(layer, x, half(64), *matmul_inputs()[1::2])[1]) == ["quantize", "scaled_mm"]


def test_attention_passes_with_a_masked_row_and_fails_without_its_last_key(checking, monkeypatch):
    q, k, v = (torch.randn(2, 4, length, 64, dtype=BF16) for length in (1, 200, 200))
    mask = torch.tensor([True, False]).view(2, 1, 1, 1).repeat(1, 1, 1, 200)
    assert agreed(run_pass(F.scaled_dot_product_attention, q, k, v, mask)[1]) == ["decode_attention"]

    def without_the_last_key(call, *outs, right=decode_attention.DecodeAttention.reference):
        right(dataclasses.replace(call, k=call.k[:, :, :-1], v=call.v[:, :, :-1]), *outs)

    monkeypatch.setattr(decode_attention.DecodeAttention, "reference", without_the_last_key)
    with pytest.raises(MismatchError, match="decode_attention"):
        run_pass(F.scaled_dot_product_attention, q, k, v)


def test_int8_matmul_that_inductor_claimed_passes(checking):
    def layer(x, w, scales):
        return F.linear(x.view(4, 2, 64), w.to(BF16)) * scales

    weight = torch.randint(-128, 128, (32, 64), dtype=torch.int8)

    assert agreed(run_pass(layer, half(8, 64), weight, half(32))[1]) == ["mixed_mm"]


def test_rows_past_the_last_group_are_not_compared(checking):
    a, b, offs = operands()
    offs[-1] = 9

    assert agreed(rewrite_and_run(torch._grouped_mm, a, b, offs)[1]) == ["grouped_mm"]


@pytest.mark.parametrize("experts", [sorted_experts, batched_experts])
def test_expert_layers_pass(checking, experts):
    _, report = rewrite_and_run(with_router(experts, top=8), *layer_inputs(experts=12))

    assert " ".join(agreed(report)).count("grouped_mm") == 2


@torch.no_grad()
def test_every_call_of_a_quantized_model_is_checked(checking):
    model = tiny_model()
    quantize_to_fp8(model.model)
    prompt, mask = left_padded_prompt([9, 2])

    _, report = run_pass(lambda: model(prompt, attention_mask=mask, use_cache=False).logits)

    assert agreed(report) == [op for op, *_ in (*FP8_LAYER, *HEAD)]
    assert report.checked[4].module == "model.model.layers.0.self_attn.o_proj"


def spoil_between_the_rewrites(monkeypatch, row):
    """As when Inductor computes a value in two ways: each rewrite agrees with stock on the inputs that it gets."""

    def spoiled(graph):
        (cosine,) = graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)
        builder = Builder(cosine.next, cosine)
        users, doubled = list(cosine.users), builder.call(torch.ops.aten.select.int, cosine, 0, row)
        doubled = builder.call(torch.ops.aten.mul.Tensor, doubled, 2)
        doubled = builder.call(torch.ops.aten.select_scatter.default, cosine, doubled, 0, row)
        for user in users:
            user.replace_input_with(cosine, doubled)

    monkeypatch.setattr(graph_pass, "round_shared_values", spoiled)


@pytest.mark.parametrize("is_written", [False, True], ids=["returned", "written to an input"])
def test_one_wrong_row_of_the_graphs_output_is_found(is_written, monkeypatch):
    def layer(x, w, out):
        result = (x @ w.t()).cos().sin()
        return out.copy_(result).ndim if is_written else result

    args = half(64, 64) / 4, half(32, 64), half(64, 32)
    assert agreed(cutlass_ops.check(layer, *args)) == ["mm"]

    spoil_between_the_rewrites(monkeypatch, row=5)
    with cutlass_ops.record() as report, pytest.raises(MismatchError, match=r"graph's output .* 1 of the 64 .* row 5 "):
        cutlass_ops.check(layer, *args)

    assert [(check.op, bool(check.mismatch)) for check in report.checked] == [
        ("mm", False),
        ("the graph's output", True),
    ]


def test_the_outputs_are_compared_with_the_same_random_numbers_and_choices(caplog):
    def layer(x, w, table):
        hidden = F.dropout(x @ w.t(), 0.5)
        return hidden * table[(x @ w.t()).topk(2).indices].sum(1)

    with caplog.at_level(logging.DEBUG, "cutlass_ops"):
        cutlass_ops.check(layer, half(64, 64), half(32, 64), half(32, 32))

    assert any(
        record.message.startswith("the graph's output") and "agrees" in record.message for record in caplog.records
    )


def test_dropout_is_named_as_unchecked(checking, caplog):
    def attend(q):
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, False, 0.5)[0]

    report = cutlass_ops.explain(attend, torch.empty(1, 2, 32, 64, dtype=BF16, device="meta"), target="sm90")

    assert [check.why_unchecked for check in report.checked] == ["dropout draws other random numbers than stock's"]
    assert any(record.levelno == logging.WARNING and "is not checked" in record.message for record in caplog.records)


def test_record_checks_forward_and_backward_at_every_size_and_only_inside_the_block(device):
    w = half(32, 64).to(device).requires_grad_()
    compiled = torch.compile(lambda x: x @ w.t(), backend="cutlass_ops", dynamic=True, mode="reduce-overhead")
    inputs = [half(rows, 64).to(device) for rows in (8, 24)]
    generator = torch.get_rng_state()

    with cutlass_ops.record(check=True) as report:
        for x in inputs:
            compiled(x).sum().backward()
    compiled(inputs[0])

    assert agreed(report) == ["mm", "mm"]
    assert [check.runs for check in report.checked] == [2, 2]
    assert torch.equal(torch.get_rng_state(), generator)


def test_variable_checks_code_that_the_graph_cache_already_has(monkeypatch):
    def run():
        torch.compiler.reset()
        torch.compile(lambda x, w: x @ w.t(), backend="cutlass_ops")(half(8, 64), half(32, 64))

    run()
    plant_in_wrapper(monkeypatch, "mm", torch.zeros_like)
    monkeypatch.setenv("CUTLASS_OPS_CHECK", "1")

    with pytest.raises(MismatchError):
        run()


def test_bad_value_of_the_variable(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CHECK", "yes")

    with pytest.raises(Exception, match="CUTLASS_OPS_CHECK is 'yes'; it must be one of 0, 1"):
        run_pass(linear, *matmul_inputs())
