"""`MixedLinear` in the place of an `nn.Linear`."""

import pytest
import torch
from torch import nn

from cutlass_ops import MixedLinear
from tests.helpers import BF16, FP16, FP32, assert_matches, assert_refused, blank, case_name, same_bits
from tests.mixed import mixed_oracle

N, K = 40, 256


def linear(dtype=BF16, device="cpu", bias=True):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Linear(K, N, bias).to(device, dtype)


def activations(*leading, device="cpu"):
    return torch.randn(*leading, K, generator=torch.Generator().manual_seed(1)).to(device, BF16)


def assert_computes(layer, x):
    out, weight = layer(x), layer.weight
    assert (out.shape, out.dtype) == ((*x.shape[:-1], N), x.dtype)
    expected = mixed_oracle(x.reshape(-1, K), weight.unpack(), weight.scales, weight.bits, weight.zeros, layer.bias)
    assert_matches(out.view(-1, N), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=case_name)
@pytest.mark.parametrize("bits, group_size", [(4, 32), (4, None), (8, 128)], ids=str)
@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "asymmetric"])
def test_every_weight_is_rounded_to_the_nearest_of_the_finest_steps(device, dtype, bits, group_size, symmetric):
    source = linear(dtype, device).requires_grad_(False)
    source.weight[0] = 0
    source.weight[1].abs_()
    weight = MixedLinear.from_linear(source, bits=bits, group_size=group_size, symmetric=symmetric).weight
    exact, steps = source.weight.T.float().unflatten(0, (len(weight.scales), -1)), weight.scales.float()
    assert ((weight.dequantize().view_as(exact) - exact).abs().amax(1) <= steps * (0.5 + 2**-14)).all()
    span = exact.abs().amax(1) if symmetric else exact.amax(1).clamp(min=0) - exact.amin(1).clamp(max=0)
    assert (steps * (2 ** (bits - symmetric) - 1) <= span * (1 + 2**-6)).all()


@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no-bias"])
def test_it_stands_in_for_a_linear(device, bias):
    source = linear(bias=bias)
    layer = MixedLinear.from_linear(source).to(device)
    assert (layer.in_features, layer.out_features) == (K, N)
    assert same_bits(layer.bias.cpu(), source.bias) if bias else layer.bias is None
    for leading in [(), (7,), (2, 3)]:
        assert_computes(layer, activations(*leading, device=device))
    assert not layer(activations(7, device=device)).requires_grad


def test_half_and_autocast(device):
    layer, x = MixedLinear.from_linear(linear(device=device)), activations(7, device=device)
    expected = layer(x)
    with torch.autocast(device, BF16):
        assert same_bits(layer(x.float()), expected)
    assert layer.half().bias.dtype == FP16
    assert_computes(layer, x.half())


def test_a_fresh_model_loads_a_saved_one(device):
    saved = nn.Sequential(MixedLinear.from_linear(linear(device=device)), nn.ReLU())
    fresh = nn.Sequential(MixedLinear(K, N, device=device, dtype=BF16, bits=8), nn.ReLU())
    x = activations(7, device=device)
    fresh.load_state_dict(saved.state_dict())
    assert same_bits(fresh(x), saved(x))


def test_moving_a_layer_leaves_the_weight_that_it_was_made_from():
    weight = MixedLinear.from_linear(linear()).weight
    assert MixedLinear.from_packed(weight).to("meta").weight.device.type == "meta"
    assert weight.device.type == "cpu"


def test_it_traces_once_and_follows_a_weight_of_another_format():
    torch.compiler.reset()
    layer = MixedLinear.from_linear(linear())
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for leading in [(2, 3), (5, 7)]:
            assert same_bits(compiled(activations(*leading)), layer(activations(*leading)))
    layer.load_state_dict(MixedLinear.from_linear(linear(), bits=8, symmetric=False).state_dict())
    assert same_bits(compiled(activations(2, 3)), layer(activations(2, 3)))


@pytest.mark.gpu
def test_compiled_with_cuda_graphs(cuda):
    torch.compiler.reset()
    layer = MixedLinear.from_linear(linear(device=cuda))
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for step in range(4):
            x = activations(7, device=cuda) + step
            assert same_bits(compiled(x), layer(x))


def with_nan():
    source = linear().requires_grad_(False)
    source.weight[3, 5] = torch.nan
    return source


@pytest.mark.parametrize(
    "function, error, arguments",
    [
        (MixedLinear, ValueError, dict(bits=2, in_features=K, out_features=N)),
        (MixedLinear, ValueError, dict(group_size=48, in_features=96, out_features=N)),
        (MixedLinear.from_linear, ValueError, dict(group_size=128, linear=nn.Linear(192, N))),
        (MixedLinear.from_linear, TypeError, dict(linear=nn.ReLU())),
        (MixedLinear.from_linear, ValueError, dict(linear=with_nan())),
        (MixedLinear.from_packed, TypeError, dict(weight=blank(BF16, N, K))),
        (MixedLinear.from_packed, ValueError, dict(bias=blank(BF16, K), weight=MixedLinear(K, N).weight)),
    ],
)
def test_bad_input(function, error, arguments):
    assert_refused(function, arguments, next(iter(arguments)), error)
