"""Every encoding of a packed weight against float64: alone, merged, gated, and as a stack of experts."""

import pytest
import safetensors.torch
import torch

import cutlass_ops
from cutlass_ops import PackedWeight, pack_weight, stack_weights
from cutlass_ops.ops import grouped_mixed_mm
from cutlass_ops.packing.pack import pack_permuted
from tests import grouped
from tests.helpers import (
    BF16,
    E4M3,
    FP16,
    FP32,
    assert_matches,
    assert_passes_opcheck,
    assert_refused,
    blank,
    capture,
    restride,
    reversed_strides,
    same_bits,
)
from tests.packed import (
    EXPERT_FORMS,
    KINDS,
    check_after_norm,
    check_combined,
    check_dense,
    check_experts,
    check_fused,
    experts_inputs,
    make_weight,
    normal,
)

FLOAT_KINDS = [kind for kind in KINDS if "int" not in kind]
UINT8 = torch.uint8


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def hopper_or_cpu(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("m", [7, 300])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", FLOAT_KINDS)
def test_matches_float64(device, kind, dtype, m):
    check_dense(device, kind, m, dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "n", "k"), [("mxfp4", 1, 32), ("mxfp4", 250, 1376), ("nvfp4", 19, 16), ("fp8", 131, 77)]
)
def test_any_size(device, kind, n, k):
    check_dense(device, kind, 7, n, k)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "nf4", "fp8-128"])
def test_the_identity_picks_out_every_weight(device, kind):
    weight = make_weight(kind, 128, 272, device)
    torch.testing.assert_close(weight.packed.dequantize().cpu().double(), weight.exact, rtol=2**-22, atol=0)
    bias = torch.zeros(272, device=device)
    out = torch.cat(
        [cutlass_ops.mixed_mm(x, weight.packed, bias=bias) for x in torch.eye(128, device=device).bfloat16().split(8)]
    )
    assert torch.equal(out, weight.packed.dequantize(BF16))


def test_mxfp4_keeps_the_whole_range_of_its_scales(device):
    exponents = torch.arange(48, 160, device=device).to(UINT8)[None]
    codes = (torch.arange(32, device=device) % 16).to(UINT8)[:, None].expand(32, exponents.numel())
    weight = pack_weight(codes, exponents, encoding="mxfp4")
    out = cutlass_ops.mixed_mm(torch.eye(32, device=device).bfloat16(), weight)
    assert torch.equal(out.float(), weight.dequantize())


@pytest.mark.parametrize("form", ["merged", "gated", "residual"])
@pytest.mark.parametrize(("kind", "m"), [("int4", 1), ("int4", 50), ("int8", 16), ("nvfp4", 7), ("nf4", 20)])
def test_weights_that_share_an_input(device, kind, m, form):
    check_fused(device, kind, form, m)


@pytest.mark.parametrize(
    ("kind", "form", "m", "k"),
    [("int4", "merged", 1, 4096), ("int4", "gated", 2, 1152), ("mxfp4", "residual", 4, 352), ("int8", "gated", 9, 256)],
)
def test_after_a_norm(hopper_or_cpu, kind, form, m, k):
    check_after_norm(hopper_or_cpu, kind, form, m, k)


@pytest.mark.parametrize(
    ("kind", "sizes"), [("mxfp4", (0, 1, 0, 0)), ("int4", (1, 0, 11, 3, 0, 2)), ("int8", (60, 0, 17))]
)
def test_experts_are_added_up(hopper_or_cpu, kind, sizes):
    check_combined(hopper_or_cpu, kind, sizes, choices=4)


@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
@pytest.mark.parametrize(("sizes", "choices"), [((1, 2, 0, 1), 4), ((0, 1, 1), 3), ((1, 1, 0, 1, 2, 1), 6)])
def test_the_experts_of_one_token_are_added_up(hopper_or_cpu, kind, sizes, choices):
    check_combined(hopper_or_cpu, kind, sizes, choices, k=1152)


def test_more_members_than_one_launch_takes(device):
    check_fused(device, "int4", "merged", 1, (16, 8, 200, 3, 64, 24))


@pytest.mark.parametrize("form", ["down", "up"])
@pytest.mark.parametrize("kind", KINDS)
def test_experts_in_every_format(device, kind, form):
    check_experts(device, kind, form)


@pytest.mark.parametrize("form", EXPERT_FORMS)
@pytest.mark.parametrize("rows", [1, 4, 8, 16, 32, 100])
def test_experts_of_every_height(device, form, rows):
    sizes = (1, 3 * rows, 0, rows // 2, 0, 2 * rows - 3 if rows > 1 else 0, rows // 2) * 2
    check_experts(device, "mxfp4", form, sizes=sizes, n=352, k=352)


@pytest.mark.parametrize(("kind", "form"), [("int8", "gpt-oss"), ("nvfp4", "gpt-oss"), ("int4", "gpt-oss")])
def test_interleaved_experts_in_fp16(device, kind, form):
    check_experts(device, kind, form, n=280, dtype=FP16)


@pytest.mark.parametrize("view", [reversed_strides, lambda x: restride(x, offset=1)], ids=["transposed", "unaligned"])
def test_experts_in_any_layout(device, view):
    def run(out, **arguments):
        given = {name: view(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
        grouped_mixed_mm.OPERATOR.run_into(out, **given)

    check_experts(device, "int4", "up", run)


def test_grouped_mm_takes_a_stack_and_traces(device):
    inputs, expected = experts_inputs(device, "mxfp4", "gpt-oss")
    out = cutlass_ops.grouped_mm(**inputs)
    assert_matches(out.cpu(), expected)
    assert same_bits(torch.compile(cutlass_ops.grouped_mm, backend="aot_eager", fullgraph=True)(**inputs), out)
    assert_passes_opcheck(
        grouped_mixed_mm.OP, dict(a=inputs["a"], **inputs["b"].operand._asdict(), offs=inputs["offs"])
    )


@pytest.mark.gpu
def test_a_graph_sees_new_offsets(cuda):
    inputs, _ = experts_inputs(cuda, "mxfp4", "gpt-oss")
    graph, out = capture(lambda: cutlass_ops.grouped_mm(**inputs))
    inputs["offs"].copy_(grouped.ends(grouped.FEW[::-1]))
    graph.replay()
    assert same_bits(out, cutlass_ops.grouped_mm(**inputs))


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "nvfp4", "fp8"])
def test_a_stack_joins_parts_and_survives_saving(kind):
    experts = [[make_weight(kind, 256, 32, "cpu", 2 * i + j).packed for j in range(2)] for i in range(3)]
    stack = stack_weights(experts)
    loaded = PackedWeight.from_state_dict(safetensors.torch.load(safetensors.torch.save(stack.state_dict())))
    assert (loaded.shape, loaded.version, loaded.encoding) == ((3, 256, 64), 2, KINDS[kind][0])
    assert torch.equal(
        loaded.dequantize(), torch.stack([torch.cat([x.dequantize() for x in parts], 1) for parts in experts])
    )


def reordered(seed, device="cpu", order=None):
    """Seed 0 is in the plain order."""
    rng = torch.Generator().manual_seed(seed if order is None else order)
    permutation = torch.randperm(128, generator=rng).int().to(device) if rng.initial_seed() else None
    q, scales = torch.randint(-8, 8, (128, 32), generator=rng.manual_seed(seed)), 2.0 ** -torch.arange(3, 7)
    return pack_permuted(q.to(device, torch.int8), scales[:, None].expand(4, 32).to(device), None, 4, permutation)


@pytest.mark.parametrize("gather", [None, [5, -1, 0, 9, 2, -10, 3, -9, 1]], ids=["in place", "gathered"])
@pytest.mark.parametrize("ends", [[2, 2, 5, 7], [4, 1, -3, 20]], ids=["sorted", "unsorted"])
def test_experts_in_act_order(device, gather, ends):
    experts = [[reordered(2 * i + j, device, order=i) for j in range(2)] for i in range(4)]
    saved = safetensors.torch.save(stack_weights(experts).cpu().state_dict())
    stack = PackedWeight.from_state_dict(safetensors.torch.load(saved)).to(device)
    wide = torch.stack([torch.cat([part.dequantize() for part in parts], 1) for parts in experts])
    assert torch.equal(stack.dequantize(), wide)

    a, offs = normal((9, 128), BF16, device, 0), torch.tensor(ends, dtype=torch.int32, device=device)
    options = dict(gather=gather and torch.tensor(gather, device=device), out_dtype=FP32)
    expected = cutlass_ops.grouped_mm(a, wide.bfloat16(), offs, **options)
    torch.testing.assert_close(cutlass_ops.grouped_mm(a, stack, offs, **options), expected, atol=1e-4, rtol=1e-4)


def test_bad_input_in_act_order():
    stack = stack_weights([reordered(1), reordered(2)])
    inputs = dict(a=blank(BF16, 3, 128), b=stack, offs=blank(torch.int32, 2))
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(gather=blank(FP32, 3)), "gather", TypeError)
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(offs=None), "offs", TypeError)
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(offs=blank(torch.int32, 3)), "offs", ValueError)
    assert_refused(stack_weights, dict(weights=[[reordered(1), reordered(0)]]), "weights", ValueError, "act-order")
    one_order = stack.state_dict() | {"permutation": stack.permutation[0]}
    assert_refused(PackedWeight.from_state_dict, dict(state=one_order), "permutation", ValueError, "[G, K] = [2, 128]")


def codes(k=64):
    return blank(UINT8, k, 8)


@pytest.mark.parametrize(
    ("name", "error", "arguments"),
    [
        ("encoding", ValueError, dict(q=codes(), scales=blank(FP32, 1, 8), encoding="fp6")),
        ("bits", ValueError, dict(q=codes(), scales=blank(UINT8, 2, 8), encoding="mxfp4", bits=8)),
        ("q", TypeError, dict(q=codes().char(), scales=blank(UINT8, 2, 8), encoding="mxfp4")),
        ("scales", TypeError, dict(q=codes(), scales=blank(FP32, 2, 8), encoding="mxfp4")),
        ("scales", ValueError, dict(q=codes(), scales=blank(UINT8, 1, 8), encoding="mxfp4")),
        ("scales", ValueError, dict(q=codes(), scales=blank(UINT8, 2, 8) + 255, encoding="mxfp4")),
        (
            "scales",
            ValueError,
            dict(q=codes(16), scales=(-torch.ones(1, 8)).to(E4M3), encoding="nvfp4", column_scales=torch.ones(1)),
        ),
        ("zeros", ValueError, dict(q=codes(), scales=blank(FP32, 1, 8), zeros=blank(FP32, 1, 8), encoding="nf4")),
        ("column_scales", ValueError, dict(q=codes(), scales=blank(E4M3, 4, 8), encoding="nvfp4")),
        ("column_scales", ValueError, dict(q=codes(), scales=blank(FP32, 1, 8), column_scales=blank(FP32, 8))),
    ],
)
def test_bad_input_to_pack_weight(name, error, arguments):
    assert_refused(pack_weight, arguments, name, error)


def test_bad_stacks():
    inputs, _ = experts_inputs("cpu", "int4", "up", n=48)
    weight = make_weight("int4", 384, 48, "cpu").packed
    assert_refused(cutlass_ops.grouped_mm, inputs, "b", ValueError, "multiple of 32")
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(b=weight), "b", ValueError)
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(a=inputs["a"][:, :380]), "a", ValueError)
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(offs=inputs["offs"][1:]), "offs", ValueError)
    assert_refused(cutlass_ops.grouped_mm, inputs | dict(scale_b=blank(FP32, 1)), "scale_b", ValueError)
    assert_refused(cutlass_ops.mixed_mm, dict(a=inputs["a"], weight=inputs["b"]), "weight", ValueError)
    assert_refused(
        stack_weights, dict(weights=[weight, make_weight("nf4", 384, 48, "cpu").packed]), "weights", ValueError
    )
