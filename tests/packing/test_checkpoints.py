"""The GPTQ and AWQ loaders, on tensors packed here by the rules of each format."""

import pytest
import torch

import cutlass_ops
from cutlass_ops import from_awq, from_gptq
from tests.helpers import (
    FP16,
    INT32,
    assert_matches,
    assert_refused,
    assert_replays_follow,
    blank,
    case_name,
    same_bits,
    to_device,
)
from tests.mixed import INT16, exact_weight, mixed_inputs, mixed_oracle

N, K = 48, 256


def layer(bits=4, group=32, seed=0):
    inputs = mixed_inputs(7, N, K, "cpu", bits=bits, group=group, signed=False, scales=FP16, zeros=INT16, seed=seed)
    inputs["zeros"] %= 2**bits
    inputs["zeros"][0, :2] = torch.tensor([0, 2**bits - 1])
    return inputs


def words(values, bits, order=None):
    """Each run of a row's values as one int32. Field `i`, from the lowest bits, has the value at `order[i]`."""
    order = order or range(32 // bits)
    runs = values.long().unflatten(1, (-1, len(order)))
    return sum(runs[..., position] << bits * field for field, position in enumerate(order)).to(INT32)


def gptq_tensors(inputs, zero_offset=1, g_idx=None):
    bits = inputs["bits"]
    qzeros = words(inputs["zeros"], bits) - zero_offset * {4: 0x11111111, 8: 0x01010101}[bits]  # as GPTQModel does
    return dict(qweight=words(inputs["q"].T, bits).T, qzeros=qzeros, scales=inputs["scales"], g_idx=g_idx, bits=bits)


def awq_tensors(inputs):
    qweight, qzeros = (words(inputs[name], 4, (0, 2, 4, 6, 1, 3, 5, 7)) for name in ("q", "zeros"))
    return dict(qweight=qweight, qzeros=qzeros, scales=inputs["scales"])


def shuffled_groups(seed=0):
    return (torch.randperm(K, generator=torch.Generator().manual_seed(seed)) // 32).int()


def assert_holds(weight, inputs):
    assert weight.permutation is None
    assert same_bits(weight.unpack().cpu(), inputs["q"])
    assert torch.equal(weight.dequantize().cpu().double(), exact_weight(inputs["q"], inputs["scales"], inputs["zeros"]))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [32, 128, None])
@pytest.mark.parametrize("checkpoint_format, zero_offset", [("gptq", 1), ("gptq_v2", 0)])
def test_gptq(device, bits, group, checkpoint_format, zero_offset):
    inputs = layer(bits, group)
    for g_idx in (None, torch.arange(K, dtype=INT32) // (group or K)):
        tensors = to_device(gptq_tensors(inputs, zero_offset, g_idx), device)
        assert_holds(from_gptq(**tensors, checkpoint_format=checkpoint_format), inputs)


@pytest.mark.parametrize("group", [32, 128, None])
def test_awq(device, group):
    inputs = layer(group=group)
    assert_holds(from_awq(**to_device(awq_tensors(inputs), device)), inputs)


def test_words_written_by_hand():
    counting, sevens, ones = torch.full((1, 8), 0x76543210).int(), torch.tensor([[0x77777777]]).int(), torch.ones(1, 8)
    assert from_gptq(counting, sevens, ones).dequantize()[:, 0].tolist() == list(range(-8, 0))
    assert from_awq(counting[:, :1], sevens, ones).unpack().tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]


@pytest.mark.parametrize(
    "bits, word, zeros",
    [(4, 0x677776F7, [8, 0, 8, 8, 8, 8, 8, 7]), (8, 0x7F03FEFF, [0, 0, 5, 128]), (4, -0x11111111, [0] * 8)],
)
def test_a_zero_point_of_0_borrows_from_the_next_in_version_1(bits, word, zeros):
    qweight, scales = torch.zeros(32, len(zeros), dtype=INT32), torch.ones(1, len(zeros))
    weight = from_gptq(qweight, torch.tensor([[word]], dtype=INT32), scales, bits=bits)
    assert (-weight.dequantize()[0]).tolist() == zeros


def test_gptq_with_act_order(device):
    inputs, g_idx = layer(), shuffled_groups()
    weight = from_gptq(**to_device(gptq_tensors(inputs, g_idx=g_idx), device))
    by_row = inputs | {name: inputs[name][g_idx] for name in ("scales", "zeros")}
    assert same_bits(weight.unpack().cpu(), inputs["q"])
    assert torch.equal(weight.dequantize().cpu().double(), exact_weight(inputs["q"], by_row["scales"], by_row["zeros"]))
    torch.compiler.reset()
    for function in (cutlass_ops.mixed_mm, torch.compile(cutlass_ops.mixed_mm, backend="aot_eager", fullgraph=True)):
        assert_matches(function(inputs["a"].to(device), weight), mixed_oracle(**by_row))


@pytest.mark.gpu
def test_act_order_in_a_graph(cuda):
    def make(seed):
        inputs = layer(seed=seed)
        weight = from_gptq(**gptq_tensors(inputs, g_idx=shuffled_groups(seed)))
        return dict(a=inputs["a"].to(cuda), weight=weight.to(cuda))

    assert_replays_follow(cutlass_ops.mixed_mm, make)


@pytest.mark.parametrize(
    "loader, error, change",
    [
        (from_gptq, TypeError, dict(qweight=blank(torch.uint8, K // 8, N))),
        (from_gptq, ValueError, dict(qweight=blank(INT32, K // 8))),
        (from_gptq, TypeError, dict(qzeros=None)),
        (from_gptq, TypeError, dict(qzeros=blank(FP16, 8, N // 8))),
        (from_gptq, ValueError, dict(qzeros=blank(INT32, 8, N // 4))),
        (from_gptq, ValueError, dict(scales=blank(FP16, 3, N))),
        (from_gptq, ValueError, dict(scales=blank(FP16, 8, N), bits=8)),
        (from_gptq, ValueError, dict(scales=blank(FP16, 8, N), qweight=blank(INT32, K, N // 8))),
        (from_gptq, TypeError, dict(g_idx=blank(FP16, K))),
        (from_gptq, ValueError, dict(g_idx=blank(INT32, K - 1))),
        (from_gptq, ValueError, dict(g_idx=blank(INT32, K))),
        (from_gptq, ValueError, dict(g_idx=shuffled_groups() + 1)),
        (from_gptq, ValueError, dict(bits=3)),
        (from_gptq, ValueError, dict(checkpoint_format="marlin")),
        (from_awq, ValueError, dict(scales=blank(FP16, 8, N), qweight=blank(INT32, N, K // 8))),
        (from_awq, ValueError, dict(qzeros=blank(INT32, N // 8, 8))),
    ],
    ids=lambda value: getattr(value, "__name__", None) or case_name(value),
)
def test_bad_input(loader, error, change):
    tensors = gptq_tensors(layer()) if loader is from_gptq else awq_tensors(layer())
    assert_refused(loader, tensors | change, next(iter(change)), error)
