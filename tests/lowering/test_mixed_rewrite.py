"""Matmuls by weights of 8-bit integers, and `mixed_mm` called by hand in a compiled function."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    allocations,
    compile_and_run,
    half,
    kernel_calls,
    only_reason,
    rms_norm,
    routed,
    run_pass,
    worst_row_error,
)
from tests.lowering.quantized_helpers import BF16_EPS, GatedMLP, integers, quantized, relu_layer, scales

FP16 = torch.float16


def inputs(m=64, n=64, k=64, dtype=BF16):
    """Square, so that any two axes could be swapped unnoticed."""
    return dict(
        x=half(m, k, dtype=dtype), w=integers(n, k), column=scales(n, dtype=dtype), bias=half(n, dtype=dtype),
        groups=scales(n, 2, 1), zeros=integers(n, 2, 1), residual=half(m, n, dtype=dtype),
    )  # fmt: skip


def check(layer, given, calls):
    result, report = run_pass(lambda given: layer(**given), given)

    assert routed(report) == calls
    wide = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in given.items()}
    assert result.dtype == given["x"].dtype
    assert worst_row_error(result, layer(**wide)) < torch.finfo(result.dtype).eps
    return report


def product(x, w):
    return x @ w.t().to(x.dtype)


def in_groups(x, w, groups, zeros=None):
    values = w.view(len(w), groups.shape[1], -1).to(x.dtype)
    return ((values if zeros is None else values - zeros) * groups).view(w.shape).to(x.dtype)


def by_sum(x, w):
    """As Inductor spells a matmul of one row on a GPU."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide).unsqueeze(2) * w.t().to(wide).unsqueeze(0)).sum(1).to(x.dtype)


COLUMN = "column scale"
FORMS = {
    "scale after": (lambda x, w, column, bias, **_: F.silu(product(x, w) * column + bias), (COLUMN, "bias", "silu")),
    "linear": (lambda x, w, column, **_: F.linear(x.view(4, 16, 64), w.to(x.dtype)) * column, (COLUMN,)),
    "linear in 3D": (
        lambda x, w, column, **_: F.linear(x.view(4, 16, 64) * 2, w.to(x.dtype)) * column,
        (COLUMN,),
    ),
    "scale before": (
        lambda x, w, column, bias, **_: F.linear(x, w.to(x.dtype) * column[:, None], bias),
        (COLUMN, "bias"),
    ),
    "unsigned": (lambda x, w, column, **_: product(x, w.view(torch.uint8)) * column, (COLUMN,)),
    "no scale": (lambda x, w, **_: product(x, w).relu(), ("relu",)),
    "groups": (lambda x, w, groups, **_: F.linear(x, in_groups(x, w, groups)), ("group scales",)),
    "groups and zeros": (
        lambda x, w, groups, zeros, **_: F.linear(x, in_groups(x, w, groups, zeros)),
        ("group scales", "zeros"),
    ),
    "zeros out of range": (
        lambda x, w, groups, zeros, **_: F.linear(x, in_groups(x, w, groups, zeros.int() * 4)),
        ("group scales", "zeros"),
    ),
    "row scale left out": (lambda x, w, column, **_: product(x, w) * column * column[:, None], (COLUMN,)),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)  # Inductor claims some of the bf16 ones before our pass.
@pytest.mark.parametrize("name", FORMS)
def test_form(name, dtype):
    layer, folded = FORMS[name]

    check(layer, inputs(dtype=dtype), [("mixed_mm", *folded)])


def test_a_residual_is_added_by_the_matmul():
    given = inputs(dtype=FP16)

    check(
        lambda x, w, column, residual, **_: product(x, w) * column + residual,
        given,
        [("fused_mixed_mm", COLUMN, "residual")],
    )
    check(
        lambda x, w, residual, **_: torch.addmm(residual, x, w.t().to(x.dtype)), given, [("fused_mixed_mm", "residual")]
    )


def test_one_row_spelled_as_a_sum_takes_its_residual():
    def layer(x, w, column, residual, **_):
        return by_sum(x, w) * column + residual

    check(layer, inputs(m=1), [("mixed_mm", COLUMN, "residual")])


def test_int8pack_mm():
    x, w, column, bias = (inputs()[name] for name in ("x", "w", "column", "bias"))

    result, report = run_pass(lambda *args: (torch._weight_int8pack_mm(*args) + bias).relu(), x, w, column)

    assert routed(report) == [("mixed_mm", COLUMN, "bias", "relu")]
    assert report.rewrites[0].replaces == "aten._weight_int8pack_mm"
    assert worst_row_error(result, (product(x.double(), w) * column + bias).relu()) < BF16_EPS


LOOK_ALIKES = {
    "a scale along K": lambda x, w, column, **_: F.linear(x, w.to(x.dtype) * column),
    "bytes that wrap": lambda x, w, column, zeros, **_: F.linear(x, (w - zeros[:, 0]).short() * column[:, None]),
    "zeros along K": lambda x, w, column, bias, **_: F.linear(x, (w.to(x.dtype) - bias) * column[:, None]),
    "zeros added": lambda x, w, column, bias, **_: F.linear(x, (w.to(x.dtype) + bias[:, None]) * column[:, None]),
    "not transposed": lambda x, w, column, **_: x @ (w.to(x.dtype) * column[:, None]),
    "groups along N": lambda x, w, column, **_: F.linear(x, (w.view(2, 32, 64) * column.view(2, 32, 1)).view(64, 64)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_a_plain_matmul(name):
    check(LOOK_ALIKES[name], inputs(dtype=FP16), [("mm",)])


STAYS = {
    "not contiguous along K": lambda x, w, **_: x @ w.to(x.dtype),
    "32, 64 or 128": lambda x, w, groups, **_: F.linear(x, in_groups(x, w, groups.repeat(1, 2, 1))),
    "alpha or beta": lambda x, w, bias, **_: torch.addmm(bias, x, w.t().to(x.dtype), alpha=2),
    "one value a tensor, a column": lambda x, w, column, **_: product(x, w) * column[:, None],
}


@pytest.mark.parametrize("reason", STAYS)
def test_reason_to_stay(reason):
    report = cutlass_ops.explain(lambda given: STAYS[reason](**given), inputs(), target="sm90")

    assert reason in only_reason(report)
    assert report.before == report.after


def test_fp32_activations_stay():
    _, report = run_pass(torch._weight_int8pack_mm, torch.randn(4, 64), integers(16, 64), scales(16))

    assert "not bf16 or fp16" in only_reason(report)


def test_unaligned_weight_stays(default_route):
    report = cutlass_ops.explain(product, half(4, 72), integers(16, 72), target="sm90")

    assert "would be copied" in only_reason(report)


def test_switches(monkeypatch):
    layer, x = quantized(relu_layer(), "weight only"), half(4, 256)
    with config.patch(emulate_precision_casts=True):
        assert "emulate_precision_casts" in only_reason(cutlass_ops.explain(layer, x, target="sm90"))
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "mixed_mm")

    report = cutlass_ops.explain(layer, x, target="sm90")

    assert "names mixed_mm" in only_reason(report)
    assert report.skipped[0].op == "aten._weight_int8pack_mm" and report.skipped[0].shapes["weight"] == (128, 256)


TORCHAO = {"row": (COLUMN,), "tensor": (COLUMN,), 64: ("group scales", "zeros")}


@pytest.mark.parametrize("granularity", TORCHAO)
def test_torchao_with_any_number_of_tokens(granularity):
    layer = quantized(relu_layer(), "weight only", granularity)
    weight, bias = layer[0].weight.dequantize(torch.float32).double(), layer[0].bias

    compiled = torch.compile(layer, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for x in (half(2, 3, 256), half(5, 40, 256)):
            assert worst_row_error(compiled(x), (x.double() @ weight.t() + bias).relu()) < BF16_EPS

    assert report.graphs == 1
    assert routed(report) == [("mixed_mm", *TORCHAO[granularity], "bias", "relu")]


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("granularity", ["row", 64])
def test_torchao_traced_for_a_gpu_reads_the_weight_in_place(default_route, granularity, tokens):
    layer = quantized(relu_layer(), "weight only", granularity)

    with config.patch(coordinate_descent_tuning=True):  # as torchao sets it
        report = cutlass_ops.explain(layer, half(1, tokens, 256), target="sm90")

    assert routed(report) == [("mixed_mm", *TORCHAO[granularity], "bias", "relu")]
    assert report.rewrites[0].kernel.endswith("_int8") and "data=arg" in kernel_calls(report)[0]
    tables = ["(4, 128)"] * 2 * (granularity == 64)  # The scales and the zeros are transposed.
    assert allocations(report) == [*tables, f"({tokens}, 128)"]


def test_siblings_are_gated_after_a_norm_of_ours():
    mlp, x, weight = quantized(GatedMLP(), "weight only"), half(2, 3, 128), half(128)

    def layer(x):
        normed = rms_norm(x, weight)
        return F.silu(mlp.gate(normed)) * mlp.up(normed)

    result, report = run_pass(layer, x)

    assert routed(report) == [("rms_norm",), ("fused_mixed_mm", COLUMN, "silu", "gate")]
    assert worst_row_error(result, layer(x)) < 2 * BF16_EPS  # Eagerly, each of six steps rounds.


@pytest.mark.parametrize(("bits", "group_size", "symmetric"), [(4, 64, False), (8, None, True)])
def test_mixed_linear_is_lowered(bits, group_size, symmetric):
    dense = torch.nn.Linear(128, 48, dtype=BF16)
    layer = cutlass_ops.MixedLinear.from_linear(dense, bits=bits, group_size=group_size, symmetric=symmetric)

    compiled = torch.compile(layer, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for x in (half(2, 3, 128), half(5, 40, 128)):
            assert torch.equal(compiled(x), layer(x))

    assert report.graphs == 1
    assert routed(report) == [("mixed_mm", "bias")]
    assert len(kernel_calls(report)) == len(allocations(report)) == 1


def test_call_by_hand_on_transposed_activations():
    weight, x = cutlass_ops.pack_weight(integers(64, 32), scales(2, 32), bits=8), half(64, 8).t()

    result, report = compile_and_run(lambda x: cutlass_ops.mixed_mm(x, weight, activation="gelu"), x)

    assert "activation='gelu'" in kernel_calls(report)[0]
    assert worst_row_error(result, F.gelu(x.double() @ weight.dequantize().double())) < BF16_EPS


@pytest.mark.parametrize("shape", [(0, 64), (32, 0)], ids=str)
def test_an_empty_weight(shape):
    def layer(x, w, scales):
        return F.linear(x, w.to(BF16) * scales)

    args = torch.ones(2, 3, shape[1], dtype=BF16), torch.ones(shape, dtype=torch.int8), half(shape[0], 1)

    assert torch.equal(run_pass(layer, *args)[0], layer(*args))
