"""`optimize` on torchao's default int4 layout. Its writer needs MSLK, so the tensors are made here."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization import Int4Tensor

import cutlass_ops
from tests.hf.checkpoints import dense_model
from tests.hf.generating import error_against, inputs, slow_passes
from tests.hf.helpers import row_error

QUERIES = "model.layers.0.self_attn.q_proj"


def quantize(layer, group):
    """Returns the weight that the layer now stands for. Some groups are far from zero, and one is constant."""
    n, k = layer.weight.shape
    groups = layer.weight.detach().float().view(n, -1, group).clone()
    groups[0] += 0.1
    groups[1, 0] = 0.03
    least, most = groups.aminmax(dim=2, keepdim=True)
    step = (most - least).clamp(min=1e-6) / 15
    values, scale, zero = ((groups - least) / step).round() - 8, step.bfloat16(), (least + 8 * step).bfloat16()
    nibbles = values.view(n, k).int() % 16
    data = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte().view(torch.int8)
    stored = Int4Tensor(data, *(x[..., 0].T.contiguous() for x in (scale, zero)), [1, group], layer.weight.shape)
    layer.weight = nn.Parameter(stored, requires_grad=False)
    return (values * scale.float() + zero.float()).view(n, k)


def pair(device, group):
    model = dense_model("qwen2").to(device)
    exact = copy.deepcopy(model).float()
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, nn.Linear):
            exact.get_submodule(name).weight.data = quantize(layer, group if layer.in_features % group == 0 else 32)
    return model, exact


@pytest.mark.parametrize("group", [32, 128, 256])
@torch.no_grad()
def test_each_layer_computes_its_stored_weight(device, untraced, group):
    model, exact = pair(device, group)
    assert "repacking" not in cutlass_ops.optimize(model).off
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, nn.Linear):
            want = exact.get_submodule(name)
            x = torch.randn(5, layer.in_features, device=device).bfloat16()
            torch.testing.assert_close(layer.weight.dequantize().T, want.weight, rtol=1e-5, atol=1e-7)
            assert row_error(layer(x), want(x.float())) < 2**-6, name


def test_generate_is_compiled(device, traced, caplog):
    model, exact = pair(device, 128)
    assert not cutlass_ops.optimize(model).off
    stock = copy.deepcopy(exact).bfloat16()
    ours, theirs = (error_against(exact, each, inputs(device), 4) for each in (model, stock))
    assert ours < 2 * theirs and traced and not slow_passes(caplog)


def test_a_layer_that_scales_its_inputs_is_left_and_named(untraced):
    model, _ = pair("cpu", 128)
    weight = model.get_submodule(QUERIES).weight
    weight.act_pre_scale = torch.ones(weight.shape[1])
    reason = cutlass_ops.optimize(model).off["repacking"]
    assert QUERIES in reason and "scales its inputs" in reason and model.get_submodule(QUERIES).weight is weight
