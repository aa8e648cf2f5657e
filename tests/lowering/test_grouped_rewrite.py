"""PyTorch's grouped matmuls: each form, what is folded in, what must not be, and the generated wrapper."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

import cutlass_ops
from tests.lowering.expert_helpers import (
    FORMS,
    G,
    K,
    N,
    assert_near,
    exact,
    folded,
    gate,
    matmul,
    operands,
    randn,
    rewrite_and_run,
)
from tests.lowering.helpers import BF16, E4M3, allocations, compile_and_run, kernel_calls, only_reason

needs_v2 = pytest.mark.skipif(torch.__version__ < "2.14", reason="dynamo cannot trace F.scaled_grouped_mm")


def check(fn, *args, roundings=1, **options):
    result, report = rewrite_and_run(fn, *args, **options)
    assert_near(result, exact(fn, *args), roundings)
    return folded(report)


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_form(form, dtype):
    assert check(matmul, *operands(form, dtype)) == [()]


@pytest.mark.parametrize("form", FORMS[:3])
def test_row_and_column_scales_with_as_many_rows_as_columns(form):
    def layer(args, row, column):
        return F.relu(matmul(*args) * row * column)

    groups = [G] * (form == "3d-3d")
    args = operands(form, E4M3, m=N), randn(*groups, N, 1), randn(*groups, 1, N)
    assert check(layer, *args) == [("row scale", "column scale", "relu")]


def test_an_empty_group_times_a_scale_that_is_not_finite_is_nan():
    args = operands("2d-2d", E4M3)
    scale = torch.ones(G, 1, N, dtype=BF16).index_fill(0, torch.tensor(1), torch.inf)

    result, report = rewrite_and_run(lambda args, scale: matmul(*args) * scale, args, scale)

    assert folded(report) == [()]
    assert result[1].isnan().all() and result[::2].isfinite().all()


def test_scales_of_one_row_for_each_group():
    args = operands("3d-3d", E4M3, m=1), randn(G, 1, 1)
    assert check(lambda args, scale: matmul(*args) * scale, *args) == [("row scale",)]


def gate_by_slices(x):
    return x[:, N // 2 :] * F.gelu(x[:, : N // 2])


def gate_read_twice(x):
    first, second = x.chunk(2, dim=-1)
    return F.silu(first) * second + second


# Each takes the product [16, N], a vector by row and one by column.
CHAINS = {
    "gate": (BF16, lambda x, r, c: gate(x), ("silu gate",)),
    "gate by slices": (BF16, lambda x, r, c: gate_by_slices(x), ("gelu gate",)),
    "all": (BF16, lambda x, r, c: gate(x + c) * r * r, ("bias", "silu gate", "row weight")),
    "outer product": (E4M3, lambda x, r, c: x * (r * c), ("row scale", "column scale")),
    "weight after activation": (E4M3, lambda x, r, c: F.silu(x) * r, ("silu", "row weight")),
    "no column scale in bf16": (BF16, lambda x, r, c: x * c, ()),
    "column scale after bias": (E4M3, lambda x, r, c: (x + c) * c, ("bias",)),
    "activation after weight": (BF16, lambda x, r, c: F.relu(x * r), ("row weight",)),
    "bias after weight": (BF16, lambda x, r, c: x * r + c, ("row weight",)),
    "bias by row": (BF16, lambda x, r, c: x + r, ()),
    "bias with alpha": (BF16, lambda x, r, c: x.add(c, alpha=2), ()),
    "product read twice": (BF16, lambda x, r, c: x * r + x, ()),
    "gate on second half": (BF16, lambda x, r, c: F.silu(x[:, N // 2 :]) * x[:, : N // 2], ()),
    "interleaved gate": (BF16, lambda x, r, c: F.silu(x[:, ::2]) * x[:, 1::2], ("silu gate", "interleaved")),
    "gate over rows": (BF16, lambda x, r, c: F.silu(x[:8]) * x[8:], ()),
    "half read twice": (BF16, lambda x, r, c: gate_read_twice(x), ()),
}


@pytest.mark.parametrize("name", CHAINS)
def test_what_follows(name):
    dtype, chain, expected = CHAINS[name]
    args = operands(dtype=dtype), randn(16, 1), randn(N)
    assert check(lambda args, r, c: chain(matmul(*args), r, c), *args, roundings=4) == [expected]


def test_roundings_are_kept_on_request():
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert check(lambda *args: F.relu(matmul(*args)), *operands()) == [()]


@pytest.mark.parametrize("same_index", [True, False])
def test_fp8_gather_needs_its_scales_gathered_alike(same_index):
    def layer(a, b, scale_a, scale_b, offs, index, other, weight):
        return matmul(a[index], b, scale_a[index if same_index else other], scale_b, offs) * weight

    args = *operands(dtype=E4M3), torch.randint(-16, 16, (16,)), torch.randperm(16), randn(16, 1)
    assert check(layer, *args) == [("gather", "row weight") if same_index else ("row scale",)]


def test_gathered_rows_with_another_reader_are_read_as_they_are():
    def layer(a, b, offs, index):
        rows = a[index]
        return torch.cat([matmul(rows, b, offs), rows], dim=1)

    assert check(layer, *operands(), torch.randperm(16)) == [()]


def scaled_v2(a, b, scale_a, scale_b, offs, recipe=ScalingType.RowWise, **options):
    return F.scaled_grouped_mm(a, b, scale_a, recipe, scale_b, recipe, offs=offs, **options)


@needs_v2
def test_v2():
    args = operands(dtype=E4M3)
    result, report = rewrite_and_run(lambda *args: scaled_v2(*args, use_fast_accum=True), *args)

    assert [call.replaces for call in report.rewrites] == ["aten._scaled_grouped_mm_v2"]
    assert "fast_accum = True" in report.after
    assert_near(result, exact(matmul, *args))


def reason_for(fn, *args):
    """PyTorch cannot run these calls on a CPU. The pass has answered by the time that it tries."""
    with cutlass_ops.record() as report, pytest.raises((RuntimeError, ValueError)):
        rewrite_and_run(fn, *args)
    return only_reason(report)


def test_blockwise_scales_stay():
    a, b, _, _, offs = operands(dtype=E4M3)
    scales = (torch.ones(shape).to(torch.float8_e8m0fnu) for shape in [(128, 4), (G, 512)])
    assert "blockwise" in reason_for(matmul, a, b, *scales, offs)


@needs_v2
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"recipe": ScalingType.BlockWise1x128}, "blockwise"),
        ({"bias": torch.ones(G, N)}, "bias or scale_result"),
        ({"contraction_dim": (0, 1)}, "contraction_dim"),
        ({"output_dtype": E4M3}, "the output is"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_v2_options_that_stay(options, reason):
    assert reason in reason_for(lambda *args: scaled_v2(*args, **options), *operands(dtype=E4M3))


@needs_v2
def test_v2_operands_that_stay():
    a, b, scale_a, scale_b, offs = operands(dtype=E4M3)
    assert "not e4m3 or e5m2" in reason_for(scaled_v2, a.to(BF16), b, scale_a, scale_b, offs)
    assert "offs must be int32" in reason_for(scaled_v2, a, b, scale_a, scale_b, offs.long())
    assert "differ in K" in reason_for(scaled_v2, a[:, :16], b, scale_a, scale_b, offs)


def test_stock_stays_on_a_cpu(default_route):
    _, report = rewrite_and_run(matmul, *operands())
    assert "not on an NVIDIA GPU" in only_reason(report)


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_is_read_where_it_is_and_the_output_is_planned(transposed):
    def layer(x, w, offs, index):
        return gate(torch._grouped_mm(x[index], w.mT if transposed else w, offs))

    x, w, offs = operands()
    args = x, w.mT if transposed else w.contiguous(), offs, torch.randperm(16)
    result, report = compile_and_run(layer, *args)

    (call,) = kernel_calls(report)
    assert re.search(r"a=arg\d+_1, b=(reinterpret_tensor\()?arg\d+_1", call)
    assert allocations(report) == ["(16, )", f"(16, {N // 2})"]  # The first is the index, once it is checked.
    assert_near(result, exact(layer, *args))


@pytest.mark.parametrize(("form", "dynamic"), [("2d-3d", False), ("3d-3d", True)])
def test_rows_are_padded_as_in_stock(form, dynamic):
    args = operands(form, n=20)
    result, report = compile_and_run(lambda *args: torch._grouped_mm(*args), *args, dynamic=dynamic)

    assert result.stride() == matmul(*args).stride()
    assert len(allocations(report)) == 1
    assert_near(result, exact(matmul, *args))


def test_one_graph_serves_every_number_of_rows():
    def layer(x, w, offs, index):
        return gate(torch._grouped_mm(x[index], w, offs))

    compiled = torch.compile(layer, backend="cutlass_ops", fullgraph=True)
    with cutlass_ops.record() as report:
        for m in (9, 40):
            args = *operands(m=m), torch.randperm(m)
            torch._dynamo.mark_dynamic(args[0], 0)
            torch._dynamo.mark_dynamic(args[3], 0)
            assert_near(compiled(*args), exact(layer, *args))

    assert folded(report) == [("gather", "silu gate")]


def test_backward_pass_is_routed():
    def gradients(fn, a, b, offs, upstream):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        return torch.autograd.grad(fn(a, b, offs), (a, b), upstream)

    args = *operands(), randn(16, N)
    compiled = torch.compile(lambda *args: torch._grouped_mm(*args), backend="cutlass_ops", fullgraph=True)
    with cutlass_ops.record() as report:
        results = gradients(compiled, *args)

    assert (len(report.rewrites), report.skipped) == (3, [])
    assert len(allocations(report)) == 3
    for result, expected in zip(results, exact(lambda *args: gradients(matmul, *args), *args), strict=True):
        assert_near(result, expected)


def test_by_hand():
    def layer(a, b, scale_a, scale_b, offs, bias, index, weight):
        return cutlass_ops.grouped_mm(
            a, b, offs, scale_a=scale_a, scale_b=scale_b, bias=bias, activation="gelu", gated=True, gather=index,
            row_weight=weight, out_dtype=torch.float32, fast_accum=True,
        )  # fmt: skip

    args = *operands(dtype=E4M3), randn(G, N), torch.randint(16, (20,)), randn(20)
    result, report = compile_and_run(layer, *args)

    assert "fast_accum=True" in kernel_calls(report)[0]
    assert report.rewrites[0].shapes["a"] == (16, K)
    assert torch.equal(result, layer(*args))
