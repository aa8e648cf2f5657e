"""The ops that the pass makes of a decode layer: their references, and on Hopper their kernels."""

import pytest
import torch

import cutlass_ops
from cutlass_ops.ops import fused_decode_attention, fused_grouped_mm, fused_mm, plan_mask, route_tokens
from tests import fused
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, INT8, assert_passes_opcheck, case_name, same_bits
from tests.kernels.dry_run import launches_on
from tests.lowering.helpers import run_python


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


GATED = {"ns": (200, 200), "gated": True, "activation": "silu"}
MATMULS = [
    {"residual": True},
    {"m": 4, "k": 2048, "ns": (256, 64, 72), "bias": True},
    {"m": 2, "k": 2880, "dtype": FP16, "norm": FP32, "adds_one": True, **GATED},
    {"m": 3, "k": 2560, "post": True, "post_adds_one": True, "adds_one": True, **GATED},
    {"k": 80, "ns": (17000,), "post": True},
    {"m": 4, "k": 4096, "ns": (4096, 1024, 1024), "quantized": E4M3, "fast_accum": True},
    {"k": 14336, "ns": (4096,), "quantized": E4M3, "norm": None, "residual": True},
    {"m": 2, "k": 1040, "quantized": E5M2, "post": True, "bias": True, **GATED},
    {"m": 3, "k": 2048, "quantized": INT8, "out_dtype": FP32},
    {"m": 2, "k": 1552, "ns": (17000,), "quantized": E4M3, "granularity": "block"},
    {"m": 3, "k": 2048, "quantized": E4M3, "granularity": "block", "norm": None, **GATED},
    # These have too many rows, or odd ones, so each step is a launch.
    {"m": 5, "post": True, "adds_one": True},
    {"m": 70, "quantized": E4M3, "adds_one": True},
    {"k": 1001},
]
ATTENTIONS = [
    {},
    {"lengths": (2100,), "heads": (32, 8), "slots": 2304},
    {"lengths": (1, 64, 65, 700, 3000), "slots": 3000, "tokens_first": True},
    {"lengths": (5,) * 40, "heads": (32, 8), "slots": 16},
    {"lengths": (900, 30), "slots": 1024, "num_splits": 5, "window": 300},
    {"lengths": (2100,), "heads": (32, 4), "slots": 2304, "norm": BF16},
    {"lengths": (9000,), "heads": (16, 1), "slots": 9000, "size": 96, "rotary": 32, "dtype": FP16, "tables": FP32},
    {"lengths": (1500, 512, 7), "heads": (8, 4), "slots": 512, "size": 256, "norm": FP32, "adds_one": True,
     "wraps": True},
    {"lengths": (130, 400), "heads": (16, 2), "slots": 400, "size": 64, "by_pair": True, "sinks": True},
    {"lengths": (700, 1), "slots": 1000, "interleaved": True, "by_pair": True, "masked": True},
    {"lengths": (700, 1, 1000), "slots": 1000, "interleaved": True, "by_pair": True, "masked": "planned"},
    {"heads": (3, 3), "size": 32, "rotary": 16, "interleaved": True},
    {"rotary": 0},
    {"lengths": (2100, 1, 129), "heads": (32, 8), "slots": 2304, "cached": E4M3},
    {"lengths": (130, 400), "heads": (16, 2), "slots": 128, "size": 64, "wraps": True, "sinks": True, "cached": E4M3},
    {"lengths": (900,), "slots": 1024, "size": 96, "rotary": 32, "dtype": FP16, "norm": FP16, "cached": E4M3},
]  # fmt: skip
GROUPS = {"scoring": "sigmoid", "bias": True, "dtype": FP32, "normalization": "sum", "eps": 1e-20, "factor": 2.5}
ROUTERS = [
    {},
    {"tokens": 37},
    {"tokens": 300, "experts": 8, "choices": 2, "normalization": "sum"},
    {"tokens": 3, "experts": 60, "choices": 4, "scoring": "none", "scores_dtype": BF16, "normalization": "softmax"},
    {"tokens": 20, "experts": 512, "choices": 16, "dtype": FP16},
    {"tokens": 5, "experts": 256, "groups": 8, "kept_groups": 4, "group_terms": 2, **GROUPS},
    {"tokens": 5, "experts": 160, "groups": 8, "kept_groups": 3, "dropped_score": -torch.inf, **GROUPS},
]
EXPERTS = [
    {},
    {"choices": 8, "experts": 128, "k": 768, "n": 2048},
    {"tokens": 16, "n": 1000},
    {"tokens": 5, "lost": 3},
    {"tokens": 3, "fp8": E4M3, "bias": True, "residual": FP32},
    {"tokens": 2, "choices": 1, "residual": None},
    {"tokens": 50},
    {"lost": 2, "bias": True, "residual": None},
    {"choices": 2, "experts": 8, "k": 1040, "n": 4096, "fp8": E4M3, "bias": True, "residual": FP32},
    {"choices": 6, "experts": 300, "k": 72, "n": 1000},
    {"choices": 8, "experts": 8, "k": 128, "n": 7176},
    {"choices": 10},
]


@pytest.mark.parametrize("options", MATMULS, ids=case_name)
def test_matmul(device, options):
    fused.check_mm(fused.mm_inputs(device, **options), overlap="stream")


def test_a_row_of_zeros_takes_the_zero_scale(device):
    inputs = fused.mm_inputs(device, m=2, quantized=E4M3)
    inputs["x"][0] = 0

    plain, as_stock = (fused.run(fused_mm, inputs | {"zero_scale": scale})[0] for scale in (1.0, 0.0))

    assert not plain[0].any() and as_stock[0].isnan().all() and same_bits(plain[1], as_stock[1])


@pytest.mark.parametrize("options", ATTENTIONS, ids=case_name)
def test_attention(device, options):
    fused.check_attention(fused.attention_inputs(device, **options))


def test_a_negative_position_counts_from_the_end(device):
    inputs = fused.attention_inputs(device)
    fused.check_attention(inputs | {"position_offset": -1 - inputs["k_cache"].shape[2]})


def test_a_cache_with_odd_strides_is_written_too(device):
    inputs = fused.attention_inputs(device)
    fused.check_attention(inputs | {name: inputs[name].mT.contiguous().mT for name in ("k_cache", "v_cache")})


def test_a_position_past_the_end_fails_as_an_index_does(device):
    script = """
        import sys, torch
        from tests import fused
        inputs = fused.attention_inputs(sys.argv[1]) | {"position_offset": 56}
        try:
            fused.run(fused.fused_decode_attention, inputs).cpu()
        except (IndexError, RuntimeError) as error:
            print(error)
    """
    output = run_python(script, device)
    assert "out of bounds" in output and (device == "cpu" or "CUDA error" in output)


@pytest.mark.parametrize("queries, causal", [(1, False), (3, True)])
def test_a_shared_plan_changes_no_bit(device, queries, causal):
    q, k, v = (torch.randn(2, heads, size, 64).to(device, BF16) for heads, size in ((8, queries), (2, 900), (2, 900)))
    mask = (torch.rand(2, 1, queries, 900) < 0.5).to(device) & (torch.arange(900, device=device) // 150 % 2 == 1)

    planned = torch.ops.cutlass_ops.decode_attention(
        q, k, v, mask=mask, causal=causal, mask_plan=plan_mask.OP(mask, causal)
    )

    assert same_bits(planned[0], cutlass_ops.decode_attention(q, k, v, mask=mask, causal=causal))


@pytest.mark.parametrize("options", ROUTERS, ids=case_name)
def test_router(device, options):
    fused.check_route(fused.route_inputs(device, **options))


def test_logits_that_are_not_finite_still_name_distinct_experts(device):
    inputs = fused.route_inputs(device, tokens=3)
    inputs["logits"][0, 5], inputs["logits"][1], inputs["logits"][2, 3:] = torch.nan, torch.inf, -torch.inf

    weights, ids, offsets, *_ = fused.run(route_tokens, inputs)

    assert ids.sort().values.tolist() == [list(range(8))] * 3 and offsets[-1] == 24
    assert weights[:2].isnan().all() and weights[2].isfinite().all()


@pytest.mark.parametrize("options", EXPERTS, ids=case_name)
def test_experts(device, options):
    fused.check_experts(fused.experts_inputs(device, **options), overlap="stream")


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_place_that_is_no_row_adds_nothing(device, tokens):
    inputs = fused.experts_inputs(device, tokens)
    inputs["places"][0, :2] = torch.tensor([-1, 2**40])
    fused.check_experts(inputs)


def test_no_tokens(device):
    assert fused.run(fused_mm, fused.mm_inputs(device, m=0))[0].shape == (0, 200)
    assert not fused.run(route_tokens, fused.route_inputs(device, tokens=0))[2].any()
    assert fused.run(fused_grouped_mm, fused.experts_inputs(device, tokens=0)).shape == (0, 200)


MAKERS = {
    fused_mm: fused.mm_inputs,
    fused_decode_attention: fused.attention_inputs,
    route_tokens: fused.route_inputs,
    fused_grouped_mm: fused.experts_inputs,
}


@pytest.mark.parametrize("module", MAKERS, ids=lambda module: module.OPERATOR.name)
def test_opcheck(module):
    assert_passes_opcheck(module.OP, MAKERS[module]("cpu"))


@pytest.mark.parametrize(
    "module, options, names",
    [
        (fused_mm, MATMULS[3], ["prologue_gated"]),
        (fused_mm, {"m": 5, "post": True}, ["sm90_norm", "sm90_norm", "once"]),
        (fused_decode_attention, ATTENTIONS[1], ["append"]),
        (fused_grouped_mm, {}, ["ragged_m_summed"]),
        (fused_grouped_mm, {"tokens": 2}, ["ragged_m", "combine_experts"]),
    ],
)
def test_launches(module, options, names):
    inputs = MAKERS[module]("cpu", **options)
    with launches_on() as launches:
        fused.run(module, inputs, "stream")

    assert len(launches) == len(names) and all(map(str.endswith, (each.spec.name for each in launches), names))
    assert module is not fused_decode_attention or launches[0].arguments.work.record_count == 0


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("garbage", [0, 255, 127])
def test_counters_need_no_cleared_memory(cuda, garbage):
    inputs = fused.attention_inputs(cuda, **ATTENTIONS[1])
    torch.cuda.empty_cache()
    [torch.full([size], garbage, dtype=torch.uint8, device=cuda) for size in (512, 2**16, 2**21) * 20]
    assert same_bits(fused.check_attention(inputs), fused.check_attention(inputs))
