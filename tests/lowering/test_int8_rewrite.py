"""Which `_int_mm` are routed, with what after them."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    assert_rounded_once,
    compile_and_run,
    kernel_calls,
    only_reason,
    routed,
    run_pass,
    worst_row_error,
)
from tests.lowering.quantized_helpers import (
    BF16_EPS,
    GatedMLP,
    integers,
    quantized,
    relu_layer,
    scales,
    torchao_as_on_a_gpu,
)

SCALED = ("row scale", "column scale")
CORRECTED = ("row scale", "zero point", "column scale")


def inputs(m=32, n=32, k=64):
    """Square, so that a row and a column could be swapped unnoticed."""
    x, w = integers(m, k), integers(n, k)
    return x, w, dict(
        row=scales(m, 1), other=scales(m, 1), column=scales(n), one=scales(), bias=torch.randn(n),
        residual=torch.randn(m, n), azp=integers(m, 1).int(), sums=w.sum(1, dtype=torch.int32), w=w,
    )  # fmt: skip


def check(after, folded, **sizes):
    x, w, given = inputs(**sizes)

    result, report = run_pass(lambda x, w, given: after(torch._int_mm(x, w.t()), **given), x, w, given)

    assert routed(report) == [("scaled_mm", *folded)]
    wide = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in given.items()}
    exact = after(x.long() @ w.long().t(), **wide).double()
    assert worst_row_error(result, exact) < max(torch.finfo(result.dtype).eps, 1e-6)
    return report


FORMS = {
    "both scales": (lambda p, row, column, **_: p * row * column, SCALED),
    "cast first": (lambda p, row, column, **_: (p.float() * column * row).to(BF16), SCALED[::-1]),
    "outer product": (lambda p, row, column, **_: (p * (row * column)).half(), SCALED),
    "expanded": (lambda p, row, **_: p * row.expand(p.shape), ("row scale",)),
    "one scale": (lambda p, one, **_: p * one, ("scale",)),
    "one for the weight": (lambda p, row, one, **_: p * row * one, ("row scale", "scale")),
    "no scale": (lambda p, **_: p.to(BF16), ()),
    "whole epilogue": (
        lambda p, row, column, bias, residual, **_: F.gelu(p * row * column + bias) + residual,
        (*SCALED, "bias", "gelu", "residual"),
    ),
    "zero point in integers": (
        lambda p, row, column, azp, sums, **_: (p - azp * sums) * row * column,
        ("zero point", *SCALED),
    ),
    "one zero point": (lambda p, row, azp, sums, **_: (p - azp[3] * sums) * row, ("zero point", "row scale")),
    "zero point in floats": (
        lambda p, row, column, azp, w, bias, **_: (p * row - (azp.float() * row) * w.sum(-1).float()) * column + bias,
        (*CORRECTED, "bias"),
    ),
    "zero point after both scales": (
        lambda p, row, column, azp, sums, **_: p * row * column - (azp * row) * (sums * column),
        (*SCALED, "zero point"),
    ),
}

# The matmul is routed with its row scale, and the rest stays.
LOOK_ALIKES = {
    "another scale": lambda p, row, other, azp, sums, **_: p * row - azp * other * sums,
    "no scale": lambda p, row, azp, sums, **_: p * row - azp * sums,
    "the scale twice": lambda p, row, azp, sums, **_: p * row - azp * row * row * sums,
    "the scale by column": lambda p, row, azp, sums, **_: p * row - azp * sums * row.view(1, -1),
    "a float zero point": lambda p, row, other, sums, **_: p * row - other * 1e4 * row * sums,
    "the other way round": lambda p, row, azp, sums, **_: azp * row * sums - p * row,
    "alpha": lambda p, row, azp, sums, **_: torch.sub(p * row, azp * row * sums, alpha=2),
    "two columns": lambda p, row, azp, sums, **_: p * row - azp.view(-1) * row * sums,
    "bytes that wrap": lambda p, row, azp, w, **_: p * row - (azp.to(torch.int8) * w[:, 0]) * row,
    "sums beyond int32": lambda p, row, azp, sums, **_: p * row - azp * row * (sums.long() << 24),
    "read twice": lambda p, row, azp, sums, **_: ((y := p * row) - azp * row * sums) * y,
}


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    report = check(*FORMS[name])

    assert report.rewrites[0].replaces == "aten._int_mm" and "aten.sub" not in report.after


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_no_zero_point(name):
    check(LOOK_ALIKES[name], ("row scale",))


@pytest.mark.parametrize(
    "after",
    [lambda p, row: p, lambda p, row: (p >> 4) * row, lambda p, row: (p * row, p), lambda p, row: p.to(torch.int8)],
    ids=["returned", "shifted", "also returned", "wrapped"],
)
def test_integer_result_stays(after):
    x, w, given = inputs()

    _, report = run_pass(lambda x, w, row: after(torch._int_mm(x, w.t()), row), x, w, given["row"])

    assert "int32 result is used as it is" in only_reason(report)
    assert report.before == report.after


def scaled(x, w, row):
    return torch._int_mm(x, w.t()) * row


def test_sums_that_could_overflow_stay():
    _, report = run_pass(scaled, integers(2, 1 << 17), integers(8, 1 << 17), scales(2, 1))

    assert "could overflow" in only_reason(report)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="_int_mm takes only int8")
def test_unsigned_operand_stays():
    _, report = run_pass(scaled, integers(4, 64, dtype=torch.uint8), integers(8, 64), scales(4, 1))

    assert "not int8" in only_reason(report)


def test_switches(monkeypatch):
    args = integers(4, 64), integers(8, 64), scales(4, 1)
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert "emulate_precision_casts" in only_reason(run_pass(scaled, *args)[1])
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "scaled_mm")
    assert "names scaled_mm" in only_reason(run_pass(scaled, *args)[1])


def test_one_graph_serves_every_size():
    def layer(x, w, row, column, azp, sums):
        return ((torch._int_mm(x, w.t()) - azp * sums) * row * column).relu()

    compiled = torch.compile(layer, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for sizes in [(5, 24, 64), (40, 16, 96)]:
            x, w, given = inputs(*sizes)
            row, column, azp, sums = (given[name] for name in ("row", "column", "azp", "sums"))
            assert_rounded_once(
                compiled(x, w, row, column, azp, sums), layer(x, w, row.double(), column.double(), azp, sums)
            )

    assert report.graphs == 1
    assert routed(report) == [("scaled_mm", "zero point", *SCALED, "relu")]


@pytest.mark.parametrize(
    ("granularity", "asymmetric", "tokens", "dtype", "folded"),
    [
        ("row", False, 6, BF16, SCALED),
        ("row", True, 6, BF16, CORRECTED),
        ("row", True, 6, torch.float16, CORRECTED),
        ("row", True, 6, torch.float32, CORRECTED),
        ("row", True, 1, BF16, ("scale", "zero point", "column scale")),
        ("tensor", False, 6, BF16, ("scale", "scale")),
        ("tensor", True, 6, BF16, ("scale", "zero point", "scale")),
    ],
    ids=str,
)
def test_torchao(granularity, asymmetric, tokens, dtype, folded):
    layer = quantized(relu_layer(), "dynamic", granularity, asymmetric, dtype=dtype)
    x = (torch.randn(1, tokens, 256) + 0.5).to(dtype)

    with torchao_as_on_a_gpu():
        result, report = run_pass(layer, x)
        expected = layer(x)

    assert routed(report) == [("scaled_mm", *folded, "bias", "relu")]
    assert result.dtype == dtype and worst_row_error(result, expected) < BF16_EPS


def test_torchao_traced_for_a_gpu(default_route):
    layer, x = quantized(relu_layer(), "dynamic", asymmetric=True), torch.randn(2, 3, 256, dtype=BF16)
    torch._dynamo.mark_dynamic(x, 0)

    report = cutlass_ops.explain(layer, x, target="sm90")

    assert routed(report) == [("scaled_mm", *CORRECTED, "bias", "relu")]
    assert report.rewrites[0].kernel != "reference"
    assert "b=reinterpret_tensor(arg" in kernel_calls(report)[0]


def test_siblings_share_their_quantization_but_not_a_kernel():
    mlp, x = quantized(GatedMLP(), "dynamic", asymmetric=True), torch.randn(2, 3, 128, dtype=BF16)

    with torchao_as_on_a_gpu():
        result, report = run_pass(mlp, x)
        expected = mlp(x)

    assert routed(report) == [("scaled_mm", *CORRECTED, last) for last in ("silu", "shared input", "residual")]
    assert report.after.count("aten.amin") == 2
    assert worst_row_error(result, expected) < BF16_EPS


def test_quantization_by_hand_is_fused():
    def layer(x, w, column):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return torch._int_mm((x / scale).round().to(torch.int8), w.t()) * scale * column

    args = torch.randn(8, 64), integers(16, 64), scales(16)
    result, report = compile_and_run(layer, *args)

    assert routed(report) == [("quantize",), ("scaled_mm", *SCALED)]
    assert worst_row_error(result, layer(*args)) < 1e-6
