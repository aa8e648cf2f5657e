"""Other libraries' kernels: FBGEMM's and MSLK's rowwise matmul is routed, and the rest are listed."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._inductor import compile_fx

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    assert_rounded_once,
    fp8,
    half,
    matmul_inputs,
    only_reason,
    quantize_rows,
    routed,
    run_pass,
    worst_row_error,
)

ROWWISE = (
    "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor? bias=None, bool use_fast_accum=True) -> Tensor"
)


def exact_rowwise(x, w, scale_x, scale_w, bias=None, use_fast_accum=True):
    product = x.double() @ w.double().t() * scale_x.reshape(*x.shape[:-1], -1) * scale_w.flatten()
    return product if bias is None else product + bias


@pytest.fixture
def define():
    """Defines an op that stands in for a library's, until the test ends."""
    with contextlib.ExitStack() as stack:

        def define(name, schema, function):
            namespace, short = name.split(".")
            if hasattr(getattr(torch.ops, namespace), short):
                pytest.skip(f"the real {name} is loaded")
            library = stack.enter_context(torch.library._scoped_library(namespace, "FRAGMENT"))
            library.define(short + schema)
            library.impl(short, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"{namespace}::{short}", function, lib=library)
            return getattr(getattr(torch.ops, namespace), short)

        yield define
        torch.compiler.reset()


@pytest.fixture
def rowwise(define, request):
    library = getattr(request, "param", "mslk")
    return define(f"{library}.f8f8bf16_rowwise", ROWWISE, lambda *args: exact_rowwise(*args).to(BF16))


@pytest.mark.parametrize("rowwise", ["fbgemm", "mslk"], indirect=True)
def test_rowwise_with_its_epilogue(rowwise):
    def layer(op, x, w, scale_x, scale_w, bias, residual):
        return F.silu(op(x, w, scale_x.flatten(), scale_w, bias)) + residual

    # With as many rows as columns, so that swapped scales show.
    args = (*matmul_inputs(m=32), torch.randn(32), half(32, 32))
    result, report = run_pass(layer, rowwise, *args)

    assert routed(report) == [("scaled_mm", "bias", "silu", "residual")] and not report.skipped
    assert report.rewrites[0].replaces == str(rowwise)
    assert_rounded_once(result, layer(exact_rowwise, *args))


@pytest.mark.parametrize(("options", "expected"), [({}, True), ({"use_fast_accum": False}, False)])
def test_fast_accum_is_the_callers(rowwise, options, expected):
    _, report = run_pass(lambda *args: rowwise(*args, **options), *matmul_inputs())

    assert f"fast_accum = {expected}" in report.after


@pytest.mark.parametrize("dynamic", [False, True])
def test_batched_rows(rowwise, dynamic):
    def layer(op, x, w, scale_x, scale_w, residual):
        return op(x, w, scale_x, scale_w).unsqueeze(1) + residual

    x, w, scale_x, scale_w = matmul_inputs(m=15)
    args = (x.view(3, 5, 64).clone(), w, scale_x.view(3, 5, 1).clone(), scale_w, half(3, 1, 5, 32))
    result, report = run_pass(layer, rowwise, *args, dynamic=dynamic)

    assert routed(report) == [("scaled_mm", "residual")]
    assert_rounded_once(result, layer(exact_rowwise, *args))


def test_fusions(rowwise, default_route, monkeypatch):
    def block(x, weights, scales):
        def project(index):
            q, scale = quantize_rows(x)
            return rowwise(q.reshape(-1, 128), weights[index], scale, scales[index]).reshape(2, 1, -1)

        return F.silu(project(0)) * project(1) + project(2) * project(3)

    args = half(2, 1, 128), [fp8(64, 128) for _ in range(4)], [torch.rand(64, 1) / 8 for _ in range(4)]

    on_h100 = cutlass_ops.explain(block, *args, target="sm90")
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    result, report = run_pass(block, *args)

    for each in (on_h100, report):
        assert [call.op for call in each.rewrites] == ["quantize", "dual_mm", "merged_mm"]
    assert worst_row_error(result, block(*args)) < torch.finfo(torch.float8_e4m3fn).eps


ROWWISE_STAYS = {
    "not e4m3": lambda x, w, scale_x, scale_w: (x.to(torch.float8_e5m2), w, scale_x, scale_w),
    "one for each row": lambda x, w, scale_x, scale_w: (x, w, scale_x, scale_w[:1]),
    "not contiguous float32": lambda x, w, scale_x, scale_w: (x, w, scale_x.repeat(1, 2)[:, 0], scale_w),
    "the bias is not": lambda *args: (*args, half(32, dtype=torch.float16)),
}


@pytest.mark.parametrize("reason", ROWWISE_STAYS)
def test_rowwise_stays(rowwise, reason):
    _, report = run_pass(lambda *args: rowwise(*args), *ROWWISE_STAYS[reason](*matmul_inputs()))

    assert reason in only_reason(report)


def test_rowwise_with_another_schema_stays(define):
    op = define("fbgemm.f8f8bf16_rowwise", "(Tensor XQ, Tensor WQ) -> Tensor", lambda x, w: x.to(BF16))

    assert "other arguments" in only_reason(run_pass(lambda *args: op(*args), *matmul_inputs()[:2])[1])


OPAQUE = {
    "vendor.fp8_gemm_nt": "a matmul",
    "vendor.cutlass_scaled_mm": "a matmul",
    "fbgemm.bf16i4bf16_shuffled": "a matmul",
    "vendor.paged_attention_v2": "attention",
    "flash_attn_9.fwd": "attention",
    "fbgemm.scale_rows": None,
    "vendor.bilinear_gamma": None,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_opaque_op(define, name):
    op = define(name, "(Tensor a, Tensor b) -> Tensor", torch.add)

    _, report = run_pass(lambda a, b: op(a, b), half(2, 3, 8), half(3, 8))

    expected = [(name, {"a": (2, 3, 8), "b": (3, 8)})] if OPAQUE[name] else []
    assert [(call.op, call.shapes) for call in report.skipped] == expected
    assert all(f"looks like {OPAQUE[name]}" in call.reason and __file__ in call.source for call in report.skipped)


def test_opaque_op_that_writes_its_output(define):
    def gemm(out, a, b):
        torch.mm(a, b, out=out)

    op = define("vendor.gemm_out", "(Tensor(a!) out, Tensor a, Tensor b) -> ()", gemm)

    def layer(a, b):
        out = a.new_empty(3, 5)
        op(out, a, b)
        return out

    _, report = run_pass(layer, half(3, 8), half(8, 5))

    assert "looks like a matmul" in only_reason(report)
    assert report.skipped[0].op == "vendor.gemm_out"


@triton.jit
def tile_product(a, b, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@triton.jit
def tile_sum(a, b, out):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(a + at) + tl.load(b + at))


def test_triton_kernel_is_known_by_its_dot():
    def layer(a, b):
        product, total = torch.empty_like(a), torch.empty_like(a)
        tile_product[(1,)](a, b, product)
        tile_sum[(1,)](a, product, total)
        return total

    def stop_after_the_pass(module, inputs, **_):
        with torch._inductor.virtualized.V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            compile_fx._recursive_post_grad_passes(module, is_inference=True)
        return torch._functorch.aot_autograd.make_boxed_func(lambda a, b: [a + b])

    with (
        mock.patch("torch.utils._triton.has_triton", return_value=True),  # Dynamo asks, and it needs a GPU.
        mock.patch.object(compile_fx, "_compile_fx_inner", stop_after_the_pass),
        cutlass_ops.record() as report,
    ):
        torch.compile(layer, backend="cutlass_ops", fullgraph=True)(torch.randn(16, 16), torch.randn(16, 16))

    assert "a matmul inside a Triton kernel" in only_reason(report)
    assert (report.skipped[0].op, report.skipped[0].shapes["a"]) == ("triton.tile_product", (16, 16))
