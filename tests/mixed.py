"""Inputs, a float64 oracle and checks for `mixed_mm`, in the manner of `helpers`.

    check_mixed(mixed_inputs(7, 272, 384, "cuda", bits=4, group=32, signed=False, zeros=torch.int16))

It takes `run=`, a stand-in for the op's `run_into`, to test one chosen config. Inputs hold the plain integers, and the
oracle never sees them packed.
"""

import math

import torch

from cutlass_ops.ops.operator import OPERATORS
from cutlass_ops.packing import pack_weight
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    FP32_STEPS,
    Expected,
    Guarded,
    assert_matches,
    epilogue_oracle,
    to_device,
)

mixed_into = OPERATORS["mixed_mm"].run_into

INT16 = torch.int16

# Each is a kernel of its own, so tests stay with these. For either width they have every group size, both signs with
# and without zeros, and scales of each dtype beside each dtype of activations.
FORMATS = [
    dict(bits=4, group=128),
    dict(bits=4, group=32, scales=FP16, signed=False, zeros=INT16),
    dict(bits=4, group=64, scales=FP32, zeros=FP32),
    dict(bits=4, group=None, signed=False, zeros=FP32, bias=FP32, activation="silu"),
    dict(bits=4, group=128, a=FP16, scales=FP16, signed=False, zeros=INT16, bias=FP16),
    dict(bits=4, group=None, a=FP16, zeros=INT16),
    dict(bits=4, group=32, a=FP16, scales=FP32, signed=False),
    dict(bits=8, group=None),
    dict(bits=8, group=128, scales=FP16, signed=False, zeros=INT16),
    dict(bits=8, group=32, scales=FP32, zeros=INT16),
    dict(bits=8, group=64, signed=False),
    dict(bits=8, group=64, a=FP16, scales=FP16, signed=False, zeros=FP32, bias=BF16, activation="gelu"),
    dict(bits=8, group=32, a=FP16),
    dict(bits=8, group=None, a=FP16, scales=FP32, signed=False, zeros=INT16),
]


def integer_range(bits, signed):
    return {(4, True): (-8, 7), (4, False): (0, 15), (8, True): (-128, 127), (8, False): (0, 255)}[bits, signed]


def mixed_inputs(
    m, n, k, device, *, bits=4, group=128, signed=True, a=BF16, scales=BF16, zeros=None, bias=None, integers=False,
    seed=0, **options,
):  # fmt: skip
    """The weight takes every value, and is scaled so that the product and the bias are of order one.

    `a`, `scales`, `zeros` and `bias` are dtypes, a `group` of None is per channel, and `options` pass through. With
    `integers`, the activations are small integers and the scales powers of two, so that no weight is rounded unless
    it has a float zero.
    """
    rng = torch.Generator().manual_seed(seed)
    low, high = integer_range(bits, signed)
    by_group = (1 if group is None else max(k // group, 1), n)
    exponents = 3 * torch.rand(by_group, generator=rng) - math.log2(max(k, 1)) / 2 - bits
    rows = torch.randint(-2, 3, (m, k), generator=rng) if integers else torch.randn(m, k, generator=rng)
    inputs = dict(
        a=rows.to(a),
        q=torch.randint(low, high + 1, (k, n), generator=rng).to(torch.int8 if signed else torch.uint8),
        scales=(2 ** (exponents.round() if integers else exponents)).to(scales),
        bits=bits,
    )
    if zeros == FP32:
        inputs["zeros"] = low + torch.rand(by_group, generator=rng) * (high - low)
    elif zeros is not None:
        inputs["zeros"] = torch.randint(low, high + 2, by_group, generator=rng).to(zeros)
    if bias is not None:
        inputs["bias"] = torch.randn(n, generator=rng).to(bias)
    return to_device(inputs | options, device)


def packed(inputs):
    return pack_weight(inputs["q"], inputs["scales"], inputs.get("zeros"), bits=inputs["bits"])


def public_arguments(inputs):
    """Those of `cutlass_ops.mixed_mm`."""
    return dict(a=inputs["a"], weight=packed(inputs), bias=inputs.get("bias"), activation=inputs.get("activation"))


def op_arguments(inputs):
    """Those of the op, in their order."""
    weight = packed(inputs)
    fields = {name: getattr(weight, name) for name in ("data", "scales", "zeros", "bits", "signed")}
    return dict(a=inputs["a"], **fields, bias=inputs.get("bias"), activation=inputs.get("activation"))


def exact_weight(q, scales, zeros=None):
    """In float64, `[K, N]`."""
    group_of_row = torch.arange(len(q), device=q.device) * len(scales) // max(len(q), 1)
    return (q.double() - (0 if zeros is None else zeros.double()[group_of_row])) * scales.double()[group_of_row]


def mixed_oracle(a, q, scales, bits, zeros=None, bias=None, activation=None):
    """A weight may be rounded to the dtype of `a`: after its scale, or before it if that is per channel."""
    after = scales.double() if len(scales) == 1 else torch.ones(1, 1, dtype=torch.float64, device=a.device)
    weight = exact_weight(q, torch.ones_like(scales) if len(scales) == 1 else scales, zeros)
    error, rounding = weight.to(a.dtype).double() - weight, torch.finfo(a.dtype).eps / 2
    a = a.double()
    product = a @ weight
    # What rounding to nearest does, and a random walk for a second rounding on the way there.
    slack = (a @ error).abs() + 4 * rounding * (a.square() @ (weight * (error != 0)).square()).sqrt()
    # The tensor cores cut their running sum to fp32, where other hardware rounds it.
    slack = slack + math.sqrt(len(q) + 16) * 2.0**-22 * (a.abs() @ weight.abs()) + FP32_STEPS * product.abs()
    return epilogue_oracle(Expected(product * after, slack * after.abs()), bias, activation)


def check_mixed(inputs, run=mixed_into, out_strides=None, out_offset=0):
    """Runs the op into a guarded output, and judges it."""
    a = inputs["a"]
    out = Guarded((len(a), inputs["q"].shape[1]), a.dtype, a.device, out_strides, out_offset)
    run(out.tensor, **op_arguments(inputs))
    out.assert_intact()
    assert_matches(out.tensor, mixed_oracle(**inputs))
    return out.tensor
