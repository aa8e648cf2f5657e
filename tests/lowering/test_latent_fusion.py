"""The fusion that moves latent attention's up-projection to the query and the output."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops.hf.routes import Scheme, scaled_linear
from cutlass_ops.lowering.inspection import checking
from tests.helpers import block_scales
from tests.lowering.helpers import (
    BF16,
    E4M3,
    allocations,
    compile_and_run,
    linear,
    quantize_rows,
    routed,
    run_pass,
    why_unfused,
    worst_row_error,
)
from tests.lowering.sdpa_helpers import as_bias, cudnn, in_float64, random_mask, sdpa

HEADS, LENGTH, LATENT, ROPE, OWN, VALUES = 4, 21, 256, 8, 32, 32
SCALE = 0.6  # as `cudnn` has it
TOLERANCE = 2**-7  # of a row: that of a few roundings to bf16


def inputs(queries=1, device="cpu"):
    q = torch.randn(2, HEADS, queries, OWN + ROPE) / 4
    weight = torch.randn(HEADS * (OWN + VALUES), LATENT) * LATENT**-0.5
    tensors = q, torch.randn(2, 1, LENGTH, LATENT), torch.randn(2, 1, LENGTH, ROPE), weight
    return *(x.to(device, BF16) for x in tensors), random_mask(2, 1, queries, LENGTH).to(device)


def by_cat(own, shared):
    return torch.cat([own, shared.expand(-1, HEADS, -1, -1)], -1)


def by_copies(own, shared):
    keys = own.new_empty(*own.shape[:3], OWN + ROPE)
    keys[..., OWN:] = shared
    keys[..., :OWN] = own
    return keys


def heads_of(product):
    return product.view(len(product), -1, HEADS, OWN + VALUES).transpose(1, 2).split([OWN, VALUES], -1)


def on_sdpa(q, k, v, mask):
    return sdpa(q, k, v, mask, scale=SCALE)


def on_cudnn(q, k, v, mask):
    return cudnn(q, k, v, as_bias(mask, -math.inf, q.dtype))


def spelled_out(q, k, v, mask):
    return (q @ k.mT * SCALE).masked_fill(~mask, -math.inf).softmax(-1) @ v


def padded(q, k, v, mask, fill=0.0, width=VALUES, **options):
    out = cutlass_ops.decode_attention(q, k, F.pad(v, (0, ROPE), value=fill), mask=mask, scale=SCALE, **options)
    return out[..., :width]


def layer(q, cache, rope, weight, mask, *, attend=on_sdpa, join=by_cat, project=F.linear, split=heads_of):
    own, values = split(project(cache, weight))
    return attend(q, join(own, rope), values, mask)


@pytest.mark.parametrize(
    "attend, join, queries, dynamic, folded",
    [
        (on_cudnn, by_cat, 3, False, ["bool mask"]),
        (on_sdpa, by_copies, 1, False, ["bool mask"]),
        (spelled_out, by_cat, 2, False, ["softmax", "bool mask"]),
        (padded, by_copies, 1, True, []),
    ],
)
def test_each_form_of_attention(attend, join, queries, dynamic, folded):
    args = inputs(queries)
    for tensor, dim in zip(args, (0, 2, 2, None, 3), strict=True):
        if dynamic and dim:
            torch._dynamo.mark_dynamic(tensor, dim)

    result, report = run_pass(partial(layer, attend=attend, join=join), *args, dynamic=None)

    assert routed(report) == [("latent_attention", "up-projection", *folded)] and not report.skipped
    assert worst_row_error(result, in_float64(layer, *args)) < TOLERANCE


@pytest.mark.parametrize("granularity", ["block", "row", "spelled out"])
def test_an_fp8_weight_is_applied_to_the_unquantized_cache(granularity):
    q, cache, rope, weight, mask = inputs()
    is_blockwise, weight = granularity == "block", (weight * LATENT**0.5).to(E4M3)
    scale = block_scales((2, 2) if is_blockwise else (len(weight), 1), torch.default_generator) * LATENT**-0.5
    widened = weight.float() * (scale.repeat_interleave(128, 0).repeat_interleave(128, 1) if is_blockwise else scale)

    def project(x, weight):
        if granularity != "spelled out":
            return scaled_linear(x, weight, scale, None, Scheme(granularity, granularity), None)
        rows, row_scale = quantize_rows(x.view(-1, LATENT))
        return linear(rows, weight, row_scale, scale, BF16).view(2, LENGTH, -1)

    with checking.switched_on():
        result, report = run_pass(partial(layer, attend=on_cudnn, project=project), q, cache, rope, weight, mask)

    assert routed(report) == [("latent_attention", "up-projection", "unquantized cache", "bool mask")]
    assert "stock quantizes" in report.checked[0].why_unchecked
    assert worst_row_error(result, in_float64(layer, q, cache, rope, widened, mask)) < TOLERANCE


def _values_first(product):
    return heads_of(product)[::-1]


def _heads_outermost(product):
    return product.view(2, HEADS, LENGTH, OWN + VALUES).split([OWN, VALUES], -1)


def _keys_outermost(product):
    return product.view(LENGTH, 2, HEADS, OWN + VALUES).permute(1, 2, 0, 3).split([OWN, VALUES], -1)


def _with_static_scale(x, weight):
    scales = torch.ones(len(weight), 1), torch.full((), 0.001)
    return scaled_linear(x, weight.to(E4M3), scales[0], None, Scheme("row", "tensor"), scales[1])


# With the reason that is given, if the graph is near enough to get one.
LOOK_ALIKES = {
    "a bias": (dict(project=lambda x, w: F.linear(x, w, w[:, 0])), "bias"),
    "an activation": (dict(project=lambda x, w: F.linear(x, w).relu()), ""),
    "a static scale, which clips": (dict(project=_with_static_scale), "scales computed for it"),
    "values first": (dict(split=_values_first), "keys' columns and then"),
    "heads outermost": (dict(split=_heads_outermost), ""),
    "keys outermost": (dict(split=_keys_outermost), ""),
    "the shared part first": (dict(join=lambda own, rope: torch.cat([rope.expand(2, HEADS, -1, -1), own], -1)), ""),
    "a part for each head": (dict(join=lambda own, rope: by_cat(own, rope + own[..., :ROPE])), ""),
    "one part for all keys": (dict(join=lambda own, rope: by_copies(own, rope[:, :, :1])), ""),
    "a second reader": (dict(attend=lambda q, k, v, mask: on_sdpa(q, k, v, mask) + v[:, :, :1]), "something else"),
    "a window": (dict(attend=partial(padded, window=5)), "window"),
    "padding that is read": (dict(attend=partial(padded, fill=1.0, width=VALUES + ROPE)), ""),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay(name):
    (options, reason), args = LOOK_ALIKES[name], inputs()

    result, report = run_pass(partial(layer, **options), *args)

    assert "latent_attention" not in [call.op for call in report.rewrites]
    assert reason in why_unfused(report, "latent_attention")
    assert worst_row_error(result, layer(*args, **options)) < TOLERANCE


def step(q, cache, rope, weight, mask, new, position):
    cache.index_copy_(2, position, new)
    return layer(q, cache, rope, weight, mask)


def step_inputs(device="cpu"):
    return *inputs(device=device), torch.randn(2, 1, 1, LATENT).to(device, BF16), torch.tensor([0], device=device)


def test_on_an_h100_nothing_of_the_caches_length_is_allocated(default_route):
    report = cutlass_ops.explain(step, *step_inputs(), target="sm90")

    assert routed(report) == [("latent_attention", "up-projection", "bool mask")] and not report.skipped
    assert report.rewrites[0].kernel == "sm90_decode_16x512_latent"
    assert allocations(report) == [f"(2, {HEADS}, 1, {VALUES})"]


def test_it_can_be_switched_off(default_route, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "latent_attention")

    report = cutlass_ops.explain(layer, *inputs(), target="sm90")

    assert "names latent_attention" in why_unfused(report, "latent_attention")
    assert "latent_attention" not in report.code and "differ in shape" in report.skipped[-1].reason


@pytest.mark.gpu
def test_on_our_kernels(cuda, default_route, monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_KERNELS")
    args = step_inputs(cuda)
    expected = in_float64(step, *args)

    with checking.switched_on():
        result, report = compile_and_run(step, *args)

    assert routed(report) == [("latent_attention", "up-projection", "bool mask")]
    assert report.checked[0].runs == 1 and worst_row_error(result, expected) < TOLERANCE
