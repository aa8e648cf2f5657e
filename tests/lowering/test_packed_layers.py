"""Packed weights in a compiled layer: merged, gated, with their residual; and torchao's weight-only formats."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cutlass_ops import MixedLinear
from cutlass_ops.hf import from_pretrained
from cutlass_ops.hf.quantizing import quantize_weights
from cutlass_ops.lowering.rewrites import expert_topk
from tests.hf.checkpoints import dense_model
from tests.hf.packed_checkpoints import PACKED
from tests.lowering.helpers import BF16, compile_and_run, rms_norm, routed, run_pass, worst_row_error
from tests.packed import make_weight, normal

TOLERANCE = 2**-6
ON_HOPPER = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])
LAYER = [
    ("fused_mixed_mm", "3 matmuls", "bias"),
    ("fused_mixed_mm", "residual"),
    ("fused_mixed_mm", "silu", "gate"),
    ("fused_mixed_mm", "residual"),
]


class Layer(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.q, self.k, self.v, self.o = (
            make(128, 256, True),
            make(128, 256, False),
            make(128, 256, False),
            make(256, 128, False),
        )
        self.gate, self.up, self.down = make(384, 256, False), make(384, 256, False), make(256, 384, False)

    def forward(self, x):
        x = x + self.o(self.q(x).tanh() * self.k(x).tanh() * self.v(x).tanh())
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def packed_linears(kind, device):
    seeds = iter(range(99))

    def make(n, k, bias):
        weight = make_weight(kind, k, n, device, next(seeds)).packed
        return MixedLinear.from_packed(weight, normal(n, BF16, device, 0) if bias else None)

    return make


def run(layer, x):
    """Inductor takes a CPU long, so there only the pass runs."""
    result, report = compile_and_run(layer, x) if x.is_cuda else run_pass(layer, x)
    assert worst_row_error(result, layer(x).double()) < TOLERANCE
    return [tuple(name for name in call if name != "group scales") for call in routed(report)]


@pytest.mark.parametrize(("kind", "rows"), [("int4", 1), ("nvfp4", 3), ("int8", 3)])
@torch.no_grad()
def test_a_layer_takes_four_launches(device, kind, rows):
    calls = run(Layer(packed_linears(kind, device)), normal((1, rows, 256), BF16, device, 0))
    assert calls == LAYER


@torch.no_grad()
def test_weights_in_different_formats_stay_apart():
    layer = Layer(packed_linears("int4", "cpu"))
    layer.up, layer.v = packed_linears("int4-32", "cpu")(384, 256, False), packed_linears("nf4", "cpu")(128, 256, False)
    calls = run(layer, normal((3, 256), BF16, "cpu", 0))
    assert ("fused_mixed_mm", "2 matmuls", "bias") in calls and not any("gate" in call for call in calls)


@pytest.mark.parametrize(("n", "is_fused"), [(96, True), (80, False)])
@torch.no_grad()
def test_the_halves_of_one_weight_are_gated_between_blocks(n, is_fused):
    linear = packed_linears("int4", "cpu")(n, 256, True)

    def gated(x):
        gate, up = linear(x).chunk(2, -1)
        return F.silu(gate) * up

    assert ("gate" in run(gated, normal((3, 256), BF16, "cpu", 0))[0]) == is_fused


@pytest.mark.fused_layer
@pytest.mark.parametrize("device", ["cpu", ON_HOPPER], indirect=True)
@torch.no_grad()
def test_the_norm_goes_into_the_matmul(device):
    layer, weight = Layer(packed_linears("int4", device)), normal(256, BF16, device, 1)

    def mlp(x):
        normed = rms_norm(x, weight)
        return x + layer.down(F.silu(layer.gate(normed)) * layer.up(normed))

    calls = run(mlp, normal((1, 1, 256), BF16, device, 0))
    assert calls == [("fused_mm", "norm", "silu", "gate"), ("fused_mixed_mm", "residual")]


@pytest.mark.fused_layer
@pytest.mark.parametrize("device", ["cpu", ON_HOPPER], indirect=True)
@pytest.mark.parametrize("weights", ["int4", "fp8"])
@torch.no_grad()
def test_quantized_experts_take_the_router_and_the_weighted_sum(device, weights, monkeypatch):
    monkeypatch.setattr(expert_topk, "DEVICES", ("cpu", "cuda"))
    model = dense_model("gpt_oss", num_local_experts=8, num_experts_per_tok=2, num_hidden_layers=1).to(device)
    quantize_weights(model, weights)
    experts, logits = model.model.layers[0].mlp.experts, normal((2, 8), BF16, device, 1)

    def block(x):
        scores, ids = logits.topk(2)
        return x + experts(x, ids, scores.softmax(1))

    calls = [call for call in run(block, normal((2, 256), BF16, device, 0)) if call[0] != "quantize"]
    assert [call[0] for call in calls] == [
        "route_tokens",
        "grouped_mm" if weights == "fp8" else "grouped_mixed_mm",
        "fused_grouped_mm",
    ]
    assert calls[1][1:] == ("gather", "bias", "silu gate") and calls[2][1:] == ("bias", "weighted sum", "residual")


@pytest.mark.fused_layer
@pytest.mark.parametrize("device", ["cpu", ON_HOPPER], indirect=True)
@torch.no_grad()
def test_experts_in_act_order_take_them_too(device, tmp_path, monkeypatch):
    monkeypatch.setattr(expert_topk, "DEVICES", ("cpu", "cuda"))
    PACKED["gptq act-order experts"](tmp_path)
    experts = from_pretrained(tmp_path, device_map=device, dtype=BF16).model.layers[0].mlp.experts
    logits = normal((2, experts.num_experts), BF16, device, 1)

    def block(x):
        scores, ids = logits.topk(2)
        return x + experts(x, ids, scores.softmax(1))

    calls = run(block, normal((2, 256), BF16, device, 0))
    assert [call[0] for call in calls] == ["route_tokens", "grouped_mixed_mm", "fused_grouped_mm"]


def torchao_layer(device, config):
    torch.manual_seed(0)
    layer = Layer(lambda n, k, bias: nn.Linear(k, n, bias, device, BF16))
    pytest.importorskip("torchao.quantization").quantize_(layer, config)
    return layer


@pytest.mark.parametrize("granularity", ["PerRow", "PerTensor"])
@torch.no_grad()
def test_torchaos_fp8_weights_are_read_in_place(device, granularity):
    ao = pytest.importorskip("torchao.quantization")
    config = ao.Float8WeightOnlyConfig(set_inductor_config=False, granularity=getattr(ao, granularity)())
    calls = run(torchao_layer(device, config), normal((3, 256), BF16, device, 0))
    assert [call[0] for call in calls] == ["fused_mixed_mm"] * 4


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("group", "rows"), [(32, 1), (128, 5), (128, 200)])
@torch.no_grad()
def test_torchaos_int4_is_read_in_place(cuda, group, rows):
    ao = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(1024, 1000, device=cuda, dtype=BF16), nn.ReLU())
    ao.quantize_(
        layer, ao.Int4WeightOnlyConfig(group, set_inductor_config=False, int4_packing_format="tile_packed_to_4d")
    )
    assert [call[0][-8:] for call in run(layer, normal((rows, 1024), BF16, cuda, 0))] == ["mixed_mm"]


def int4_matmul_on_a_cpu(x, words, group, scales):
    """PyTorch's CUDA kernel. Each word has a lane's pairs of two fragments, the even elements in its low half."""
    places = torch.meshgrid(*map(torch.arange, (*words.shape, 2, 2, 2)), indexing="ij")
    n_tile, k_tile, lane, word, fragment, half, odd = places
    k = 32 * (k_tile * words.shape[3] + word) + 16 * fragment + 8 * half + 2 * (lane % 4) + odd
    q = torch.empty(x.shape[1], 8 * len(words))
    q[k, 8 * n_tile + lane // 4] = (words[places[:4]] >> 16 * odd + 8 * fragment + 4 * half & 15).float()
    scale, offset = scales.float().repeat_interleave(group, 0).unbind(2)
    return (x.float() @ ((q - 8) * scale + offset)).to(x.dtype)


@pytest.mark.parametrize(("tiles", "is_routed"), [(8, True), (4, False)])
def test_pytorchs_int4_matmul_is_routed_in_the_layout_that_we_read(tiles, is_routed):
    words = torch.randint(-(2**31), 2**31, (5, 16 // tiles, 32, tiles // 2), dtype=torch.int32)
    scales, residual = normal((4, 40, 2), BF16, "cpu", 1) / 64, normal((3, 40), BF16, "cpu", 2)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_weight_int4pack_mm", int4_matmul_on_a_cpu, "CPU")
        calls = run(
            lambda x: torch._weight_int4pack_mm(x, words, 64, scales) + residual, normal((3, 256), BF16, "cpu", 0)
        )

    assert calls == [("fused_mixed_mm", "residual")] * is_routed
