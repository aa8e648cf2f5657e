"""Dynamic quantization and RMS norms, and the formulas that look alike and must not match."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    E4M3,
    assert_rounded_once,
    compile_and_run,
    half,
    in_float64,
    quantize_rows,
    rms_norm,
    routed,
    run_pass,
    why_unfused,
    wrapper_lines,
)


def by_scale(x, scale, limit=448):
    return (x / scale).clamp(-limit, limit).to(E4M3), scale


def row_amax(x):
    return x.abs().amax(-1, keepdim=True)


def int8_rows(x, rounding=torch.round):
    scale = x.abs().amax(-1) / 127
    return rounding(x * (1 / scale[..., None])).clamp(-128, 127).to(torch.int8), scale


def viewed_blocks(x):
    q, scale = quantize_rows(x.view(*x.shape[:-1], -1, 128))
    return q.view(x.shape), scale.squeeze(-1)


def repeated_blocks(x, size=128):
    scale = x.view(*x.shape[:-1], -1, size).abs().amax(-1) / 448
    return by_scale(x, scale.repeat_interleave(size, -1))[0], scale


def torchao(block):
    from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

    def quantize(x):
        scale = _choose_scale_float8(x, block or x.shape)
        return _quantize_affine_float8(x, scale), scale

    return quantize


MATCHED = {
    "torchao by row": (torchao([1, 1, 256]), E4M3, "row"),
    "torchao by tensor": (torchao(None), E4M3, "tensor"),
    "torchao by block": (torchao([1, 1, 128]), E4M3, "block"),
    "e5m2": (lambda x: quantize_rows(x, torch.float8_e5m2), torch.float8_e5m2, "row"),
    "max": (lambda x: by_scale(x, x.abs().max().float() / 448), E4M3, "tensor"),
    "int8": (int8_rows, torch.int8, "row"),
    "viewed blocks": (viewed_blocks, E4M3, "block"),
    "repeated blocks": (repeated_blocks, E4M3, "block"),
}

LOOK_ALIKES = {
    "another largest value": lambda x: by_scale(x, row_amax(x) / 240),
    "a tighter clamp": lambda x: by_scale(x, row_amax(x) / 448, limit=400),
    "a floor under amax": lambda x: by_scale(x, row_amax(x).clamp(min=1e-4) / 448),
    "no abs": lambda x: by_scale(x, x.amax(-1, keepdim=True) / 448),
    "by column": lambda x: by_scale(x, x.abs().amax(0, keepdim=True) / 448),
    "row scales along the columns": lambda x: by_scale(x, x.abs().amax(-1) / 448),
    "scale of another tensor": lambda x: by_scale(x, row_amax(x.t()) / 448),
    "amax used twice": lambda x: (*by_scale(x, (amax := row_amax(x)) / 448), amax),
    "int8 that truncates": lambda x: int8_rows(x, rounding=torch.positive),
    "FP8 of integers": lambda x: ((x / (row_amax(x) / 448)).round().to(E4M3),),
    "blocks of 64": lambda x: repeated_blocks(x, 64),
}


@pytest.mark.parametrize("name", MATCHED)
def test_matched(name):
    chain, dtype, granularity = MATCHED[name]
    x = half(2, 3, 256)

    results, report = run_pass(chain, x)

    assert routed(report) == [("quantize",)]
    assert "aten.abs" not in report.after
    ours = cutlass_ops.quantize(x, dtype, granularity=granularity)
    for result, own, theirs in zip(results, ours, chain(x), strict=True):
        assert (result.shape, result.dtype) == (theirs.shape, theirs.dtype)
        assert torch.equal(result.float().flatten(), own.to(result.dtype).float().flatten())
    torch.testing.assert_close(results[1].float(), chain(x)[1].float(), rtol=torch.finfo(BF16).eps, atol=0)


@pytest.mark.parametrize("name", MATCHED)
def test_zeros_get_the_formulas_scale_and_values(name, device):
    """The program may go on to use them, as a calibration does the largest scale."""
    chain, _, granularity = MATCHED[name]
    x = half(2, 3, 256).to(device)
    x[1, 1:] = 0
    x *= granularity != "tensor"

    (q, scale), report = run_pass(chain, x)

    expected_q, expected_scale = chain(x)
    assert routed(report) == [("quantize",)]
    torch.testing.assert_close(scale.float(), expected_scale.float(), rtol=torch.finfo(BF16).eps, atol=0)
    torch.testing.assert_close(q[1, 1:].float(), expected_q[1, 1:].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 256), (2, 0, 256)], ids=str)
@pytest.mark.parametrize("in_blocks", [False, True])
def test_no_rows(shape, in_blocks):
    def chain(x):
        return quantize_rows(x.view(*shape[:-1], 2, 128) if in_blocks else x)

    results, _ = compile_and_run(chain, half(*shape))

    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in chain(half(*shape))]


def test_blocks_of_a_dynamic_width():
    x = half(3, 256)
    torch._dynamo.mark_dynamic(x, 0)

    (q, scale), _ = compile_and_run(lambda x: quantize_rows(x.unflatten(-1, (-1, 128))), x, dynamic=True)

    torch.testing.assert_close((q.float() * scale).flatten(1), x.float(), rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike(name):
    _, report = run_pass(LOOK_ALIKES[name], torch.randn(256, 256))

    assert report.before == report.after


LEFT = {
    "computed input": (lambda x, w: quantize_rows(x.sin()), "computes its input"),
    "norm of a computed input": (lambda x, w: quantize_rows(rms_norm(x.sin(), w)), "computes its input"),
    "computed weight": (lambda x, w: quantize_rows(rms_norm(x, 1 + w)), "or its weight"),
    "read by a pointwise op": (lambda x, w: quantize_rows(x)[0].float() * w, "reads its result"),
    "transposed": (lambda x, w: quantize_rows(x.t()), "not contiguous"),
}


@pytest.mark.parametrize("name", LEFT)
def test_left_to_inductor(name):
    layer, reason = LEFT[name]

    _, report = run_pass(layer, half(32, 32), half(32))

    assert not report.rewrites
    assert reason in why_unfused(report, "quantize")


def test_norm_is_folded_for_any_number_of_rows():
    def layer(x, weight):
        return quantize_rows(rms_norm(x, weight))

    x, weight = half(2, 3, 64), half(64)
    torch._dynamo.mark_dynamic(x, 1)

    _, report = compile_and_run(layer, x, weight)
    x = half(2, 5, 64)
    (q, scale), later = compile_and_run(layer, x, weight)

    assert (routed(report), later.graphs) == ([("quantize", "norm")], 0)
    assert not any("cpp_fused" in line for line in wrapper_lines(report))
    torch.testing.assert_close((q.float() * scale).double(), in_float64(rms_norm, x, weight), rtol=2**-4, atol=1e-4)


def scaled_by_root(x, weight, under_root):
    return (x.float() * torch.rsqrt(under_root(x.float())) * weight).to(x.dtype)


NORMS = {
    "transformers": rms_norm,
    "F.rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 0.1),
    "x * x": lambda x, w: scaled_by_root(x, w, lambda x: (x * x).mean(-1, keepdim=True) + 0.1),
}

NOT_NORMS = {
    "sum": lambda x, w: scaled_by_root(x, w, lambda x: x.pow(2).sum(-1, keepdim=True) + 0.1),
    "over the rows": lambda x, w: scaled_by_root(x, w, lambda x: x.pow(2).mean(0, keepdim=True) + 0.1),
    "no keepdim": lambda x, w: scaled_by_root(x, w, lambda x: x.pow(2).mean(-1) + 0.1),
    "fourth power": lambda x, w: scaled_by_root(x, w, lambda x: x.pow(4).mean(-1, keepdim=True) + 0.1),
    "of another tensor": lambda x, w: scaled_by_root(x, w, lambda x: x.t().pow(2).mean(-1, keepdim=True) + 0.1),
    "a weight a row": lambda x, w: rms_norm(x, w[:, None]),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_before_our_matmul(name):
    x, weight, identity = half(32, 32), half(32), torch.eye(32, dtype=BF16)

    result, report = run_pass(lambda x, weight, w: NORMS[name](x, weight) @ w, x, weight, identity)

    assert routed(report) == [("rms_norm",), ("mm",)]
    assert_rounded_once(result, in_float64(NORMS[name], x, weight))


@pytest.mark.parametrize("name", NOT_NORMS)
def test_not_a_norm(name):
    _, report = run_pass(lambda x, weight, w: NOT_NORMS[name](x, weight) @ w, half(32, 32), half(32), half(32, 32))

    assert routed(report) == [("mm",)]


def test_norm_that_inductor_also_reads_stays():
    def layer(x, weight, w):
        normed = rms_norm(x, weight)
        return normed @ w, normed.sin()

    _, report = run_pass(layer, half(32, 32), half(32), half(32, 32))

    assert "other than our kernels" in why_unfused(report, "norm")


def test_norm_whose_steps_a_backward_needs_stays():
    x, weight, w = half(32, 32).requires_grad_(), half(32), half(32, 32)

    _, report = run_pass(lambda x, weight, w: rms_norm(x, weight) @ w, x, weight, w)

    assert routed(report) == [("mm",)]
