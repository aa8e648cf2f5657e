"""Inputs, float64 oracles and checks for the ops of a dense layer, in the manner of `helpers`.

    check_mm(mm_inputs(7, 96, 512, "cuda", bias=BF16, residual=BF16))
    check_dual(dual_inputs(7, 96, 512, "cuda", a=E4M3, scales="block", batches=((3,), (), (3,))))
    check_merged(merged_inputs(7, (96, 33, 33), 512, "cuda", a=E4M3, biases=(BF16, None, BF16)))
    check_quantize(quantize_inputs((7, 4096), "cuda", granularity="block", norm_weight=BF16))
    check_rms_norm(rms_norm_inputs((7, 4096), "cuda"))

Each check takes `run=`, a stand-in for the op's `run_into`, to test one chosen config. To replace only the launcher:

    check_dual(inputs, run=launching(dual_into, functools.partial(launch, config=config)))

The oracles run on the CPU.
"""

import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import quantize
from cutlass_ops.ops.operator import OPERATORS
from tests.grouped import list_oracle
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP32_STEPS,
    Expected,
    Guarded,
    assert_matches,
    bits,
    block_scales,
    blocks,
    epilogue_oracle,
    restride,
)

dual_into = OPERATORS["dual_mm"].run_into
merged_into = OPERATORS["merged_mm"].run_into
mm_into = OPERATORS["mm"].run_into
rms_norm_into = OPERATORS["rms_norm"].run_into

# Few rows and many take different kernels, and each new combination of dtypes, layouts and options compiles one.
FEW_ROWS, MANY_ROWS = (1, 7, 64), (129, 300)
N, K = 272, 400
BLOCK = 128
BATCHES = [  # of a, b0 and b1
    ((3,), (), ()),
    ((2, 3), (1,), ()),
    ((), (3,), (3,)),
    ((3,), (3,), (3,)),
    ((3,), (), (3,)),
    ((1,), (3,), (1,)),
    ((2, 3), (2, 3), (2, 3)),
    ((2, 3), (2, 1), (2, 1)),
    ((2, 1), (3,), (2, 3)),
]
LARGEST = {E4M3: 448, E5M2: 57344, torch.int8: 127}

_NORM_STEPS = 2.0**-19  # A sum of squares in fp32, the hardware's reciprocal root and a few roundings.


def on(device, inputs):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)


def launching(run_into, launch):
    """`run_into`, with `launch` as its kernel."""

    def run(*args, **kwargs):
        with mock.patch.object(dispatch, "kernel_for", lambda *_: launch):
            run_into(*args, **kwargs)

    return run


# Inputs. A product, a bias and a residual are each of order one. `options` pass through.


class _Draw:
    def __init__(self, seed, k, integers=False):
        self.rng, self.factor, self.integers = torch.Generator().manual_seed(seed), max(k, 1) ** -0.25, integers

    def normal(self, shape, dtype):
        return torch.randn(shape, generator=self.rng).to(dtype)

    def operand(self, shape, dtype, major):
        if self.integers:
            values = torch.randint(-2, 3, shape, generator=self.rng).float()
        else:
            values = self.normal(shape, FP32) * (1 if dtype.itemsize == 1 else self.factor)
        return (values if major == "row" else values.mT.contiguous().mT).to(dtype)

    def scale(self, kind, operand, along):
        """For `a` along "rows", and for a weight along "columns"."""
        *batch, height, width = operand.shape
        by_row = along == "rows"
        shape = {
            "tensor": (),
            "matrix": (*batch, 1, 1),
            "row": (*batch, height, 1) if by_row else (*batch, 1, width),
            "block": (*batch, height if by_row else blocks(height), blocks(width)),
        }[kind]
        return block_scales(shape, self.rng) * self.factor


def mm_inputs(
    m, n, k, device, *, a=BF16, layout="row-column", bias=None, residual=None, integers=False, seed=0, **options
):
    """`a`, `bias` and `residual` are dtypes. `layout` says whether `a` and `b` are row-major or column-major."""
    draw = _Draw(seed, k, integers)
    major_a, major_b = layout.split("-")
    inputs = dict(a=draw.operand((m, k), a, major_a), b=draw.operand((k, n), a, major_b))
    if bias is not None:
        inputs["bias"] = draw.normal(n, bias)
    if residual is not None:
        inputs["residual"] = draw.normal((m, n), residual)
    return on(device, inputs | options)


def dual_inputs(
    m, n, k, device, *, a=BF16, b=None, layout="row-column-column", batches=((), (), ()), widths=None, scales="row",
    biases=(BF16, BF16), integers=False, seed=0, **options,
):  # fmt: skip
    """`layout` and `batches` go by `a`, `b0` and `b1`; `widths`, each `n` or 1, and the dtypes `biases` by side.

    FP8 operands come with `scales`: "tensor", "matrix", "row" or "block", or one of those for each operand. A scale or
    a bias has the batch dimensions of its operand.
    """
    draw = _Draw(seed, k, integers)
    matrices = [(m, k), *((k, width) for width in widths or (n, n))]
    kinds = (scales,) * 3 if isinstance(scales, str) else scales
    inputs = {}
    for i, (name, major) in enumerate(zip(("a", "b0", "b1"), layout.split("-"), strict=True)):
        inputs[name] = draw.operand((*batches[i], *matrices[i]), (b or a) if i else a, major)
        if a.itemsize == 1:
            inputs[f"scale_{name}"] = draw.scale(kinds[i], inputs[name], "columns" if i else "rows")
        if i and biases[i - 1] is not None:
            width = matrices[i][1]
            inputs[f"bias{i - 1}"] = draw.normal((*batches[i], 1, width) if batches[i] else width, biases[i - 1])
    return on(device, inputs | options)


def merged_inputs(
    m, ns, k, device, *, a=BF16, b=None, majors=("column",), scale_a="row", scales_b=("row",), biases=(BF16,),
    integers=False, seed=0, **options,
):  # fmt: skip
    """`majors`, `scales_b` ("row" or "tensor") and the dtypes `biases` repeat over the members."""
    draw = _Draw(seed, k, integers)
    bs = [draw.operand((k, n), b or a, major) for n, major in zip(ns, itertools.cycle(majors))]
    inputs = dict(a=draw.operand((m, k), a, "row"), bs=bs)
    if a.itemsize == 1:
        inputs["scale_a"] = draw.scale(scale_a, inputs["a"], "rows")
        inputs["scales_b"] = [draw.scale(kind, x, "columns") for x, kind in zip(bs, itertools.cycle(scales_b))]
    if biases:
        inputs["biases"] = [dtype and draw.normal(n, dtype) for n, dtype in zip(ns, itertools.cycle(biases))]
    return on(device, inputs | options)


def quantize_inputs(shape, device, *, x=BF16, dtype=E4M3, norm_weight=None, seed=0, **options):
    """`x` and `norm_weight` are dtypes. Magnitudes differ from row to row, and from block to block."""
    draw = _Draw(seed, 1)
    *rows, k = shape
    sizes = draw.normal((*rows, 1), FP32) + draw.normal((*rows, blocks(k)), FP32) / 2
    values = draw.normal(shape, FP32) * sizes.exp().repeat_interleave(BLOCK, -1)[..., :k]
    inputs = dict(x=values.to(x), dtype=dtype)
    if norm_weight is not None:
        inputs["norm_weight"] = draw.normal(k, norm_weight)
    return on(device, inputs | options)


def rms_norm_inputs(shape, device, *, x=BF16, weight=BF16, seed=0, **options):
    drawn = quantize_inputs(shape, device, x=x, norm_weight=weight, seed=seed)
    return dict(x=drawn["x"], weight=drawn["norm_weight"]) | options


# Oracles


def mm_oracle(a, b, bias=None, activation=None, residual=None):
    a, b, bias, residual = on("cpu", (a, b, bias, residual))
    return epilogue_oracle(_side(a, b, None, None, bias), None, activation, residual)


def dual_oracle(**inputs):
    """Its value can be differentiated, as can that of `mm_oracle`, if the operands are given in float64."""
    return _dual_oracle(**on("cpu", inputs))


def _dual_oracle(
    a, b0, b1, scale_a=None, scale_b0=None, scale_b1=None, bias0=None, bias1=None, activation="silu", out_dtype=None,
    fast_accum=False,
):  # fmt: skip
    gate = epilogue_oracle(_side(a, b0, scale_a, scale_b0, bias0, fast_accum), None, activation)
    up = _side(a, b1, scale_a, scale_b1, bias1, fast_accum)
    value = gate.value * up.value
    slack = gate.slack * (up.value.abs() + up.slack) + gate.value.abs() * up.slack
    return Expected(value, slack + FP32_STEPS * value.abs())


def merged_oracle(a, bs, scale_a=None, scales_b=None, biases=None, out_dtype=None, fast_accum=False):
    a, bs, scale_a, scales_b, biases = on("cpu", (a, bs, scale_a, scales_b, biases))
    members = zip(bs, scales_b or [None] * len(bs), biases or [None] * len(bs), strict=True)
    sides = [_side(a, b, scale_a, scale_b, bias, fast_accum) for b, scale_b, bias in members]
    return Expected(torch.cat([x.value for x in sides], 1), torch.cat([x.slack for x in sides], 1))


def _side(a, b, scale_a, scale_b, bias, fast_accum=False):
    """`a @ b` with its scales and its bias, one matrix of the batch at a time."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    result = Expected(torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.float64))
    factors = [x.reshape(1, 1) if x.numel() == 1 else x for x in (scale_a, scale_b) if x is not None]
    for index in itertools.product(*map(range, batch)):
        matrices = [[x.expand(*batch, -1, -1)[index]] for x in (a, b, *factors)]
        (part,) = list_oracle(*matrices, fast_accum=fast_accum)
        result.value[index], result.slack[index] = part.value, part.slack.detach()
    return epilogue_oracle(result, bias)


def rms_norm_oracle(x, weight, eps=1e-6):
    x = x.cpu().double()
    value = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.cpu().double()
    return Expected(value, _NORM_STEPS * value.abs())


def quantize_oracle(x, dtype, granularity="row", norm_weight=None, eps=1e-6):
    """The expected values and scales, for finite input. An int8 value is to be judged as a float."""
    x = x.cpu().double() if norm_weight is None else rms_norm_oracle(x, norm_weight, eps).value
    steps = 0 if norm_weight is None else _NORM_STEPS
    parts = [x.flatten()] if granularity == "tensor" else [x] if granularity == "row" else x.split(BLOCK, -1)
    amax = torch.stack([F.pad(part.abs(), (0, 1)).amax(-1) for part in parts], -1)
    scale = (amax / LARGEST[dtype]).float().double()[..., : blocks(x.shape[-1]) if granularity == "block" else 1]
    scale = scale.masked_fill(scale == 0, 1)
    value = x / (scale[..., torch.arange(x.shape[-1]) // BLOCK] if granularity == "block" else scale)
    value = value.clamp(-128 if dtype == torch.int8 else -LARGEST[dtype], LARGEST[dtype])
    slack = (2.0**-23 + 2 * steps) * value.abs() + (0.5 if dtype == torch.int8 else 0)
    scale = scale.reshape(()) if granularity == "tensor" else scale
    return Expected(value, slack), Expected(scale, steps * scale)


# Running and judging


def _check(run, arguments, expected, dtype, device, out_padding=0, out_offset=0):
    """Runs the op into a guarded output, whose rows lie `out_padding` elements apart, and judges it."""
    *outer, width = shape = expected.value.shape
    strides = torch.empty(*outer, width + out_padding, device="meta").stride()
    out = Guarded(shape, dtype, device, strides, out_offset)
    run(out.tensor, **arguments)
    out.assert_intact()
    assert_matches(out.tensor, expected)
    return out.tensor


def _out_dtype(inputs):
    return inputs.get("out_dtype") or (FP16 if inputs["a"].dtype == FP16 else BF16)


def check_mm(inputs, run=mm_into, **where):
    return _check(run, inputs, mm_oracle(**inputs), _out_dtype(inputs), inputs["a"].device, **where)


def check_dual(inputs, run=dual_into, **where):
    return _check(run, inputs, dual_oracle(**inputs), _out_dtype(inputs), inputs["a"].device, **where)


def check_merged(inputs, run=merged_into, **where):
    lists = {name: list(inputs.get(name) or []) for name in ("bs", "scales_b", "biases")}
    arguments = {"scale_a": None} | inputs | lists
    return _check(run, arguments, merged_oracle(**inputs), _out_dtype(inputs), inputs["a"].device, **where)


def check_rms_norm(inputs, run=rms_norm_into, out_offset=0):
    x = inputs["x"]
    return _check(run, inputs, rms_norm_oracle(**inputs), x.dtype, x.device, out_offset=out_offset)


def run_quantize(inputs, run=quantize.OPERATOR.run_into, out_offset=0):
    """Runs the op into guarded outputs, and returns them on the CPU. Without a norm, they have the reference's bits."""
    x, norm_weight, inputs = inputs["x"], inputs.get("norm_weight"), {"dtype": E4M3} | inputs
    wanted = quantize.OPERATOR.reference(**on("cpu", inputs))
    outs = [Guarded(like.shape, like.dtype, x.device, offset=out_offset) for like in wanted]
    run(outs[0].tensor, [outs[1].tensor], **inputs)
    for name, out, like in zip(("q", "scale"), outs, wanted, strict=True):
        out.assert_intact()
        if norm_weight is None:
            found = out.tensor.cpu()
            wrong = (bits(found) != bits(like)) & ~(found.float().isnan() & like.float().isnan())
            assert not wrong.any(), f"{name}: {wrong.sum()} differ from the reference, first {wrong.nonzero()[0]}"
    return tuple(out.tensor.cpu() for out in outs)


def check_quantize(inputs, **how):
    q, scale = run_quantize(inputs, **how)
    expected_q, expected_scale = quantize_oracle(**inputs)
    assert_matches(torch.atleast_1d(scale), expected_scale[None] if scale.ndim == 0 else expected_scale, "scale")
    assert_matches(q if q.is_floating_point() else q.float(), expected_q, "q")
    return q, scale


# Views


def misaligned(inputs):
    """Every tensor one element past an aligned address, amid NaN."""
    return tree_map_only(torch.Tensor, lambda x: restride(x, offset=1), inputs)


def sliced(inputs):
    """Every matrix as a part of a larger one, amid NaN. What was aligned stays so."""

    def cut(x):
        if x.ndim < 2:
            return x
        if x.stride(-1) != 1:
            return cut(x.mT).mT
        larger = torch.empty(*x.shape[:-2], x.shape[-2] + 3, x.shape[-1] + 32, device="meta")
        return restride(x, larger.stride(), offset=16)

    return tree_map_only(torch.Tensor, cut, inputs)


def stepped(inputs):
    """Every tensor with NaN between any two elements."""
    return tree_map_only(torch.Tensor, lambda x: restride(x, [2 * stride for stride in x.stride()]), inputs)


VIEWS = (misaligned, sliced, stepped)
