"""Inputs, a float64 oracle and checks for `grouped_mm`, in the manner of `helpers`.

    check_grouped(grouped_inputs("2Dx3D", FEW, "cuda", a=E4M3, gather=torch.int64, gated=True))
    check_list(list_inputs([(7, 96, 512), (300, 64, 128)], "cuda", bias=BF16))

Both take `run=`, a stand-in for the op's `run_into`, to test one chosen config. The oracle runs on the CPU.
"""

import gc
import itertools
import math

import torch

from cutlass_ops.ops.operator import OPERATORS
from tests.helpers import (
    ACTIVATIONS,
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32_STEPS,
    Expected,
    Guarded,
    assert_matches,
    block_scales,
    blocks,
    scaled_mm_oracle,
    to_device,
)

stacked_into = OPERATORS["grouped_mm"].run_into
list_into = OPERATORS["grouped_mm_list"].run_into

FORMS = ("2Dx3D", "3Dx3D", "3Dx2D", "2Dx2D")
# Whether `a` and `b` are row-major or column-major. The first is the fast layout.
LAYOUTS = ("row-column", "row-row", "column-column", "column-row")

# Groups of a few rows and of hundreds take different kernels. Each new combination of dtypes, layouts and options
# compiles both, so most tests stay with these sizes and with no option or all of them.
FEW = (1, 0, 7, 3, 0, 16, 2)
MANY = (300, 1, 0, 130, 513, 257)
M, N, K = 136, 272, 400
FUSED = dict(bias=BF16, activation="silu", gated=True, gather=torch.int64, row_weight=BF16)
# gpt-oss's gate, with a limit that sums of order one often reach.
CLAMPED = dict(activation="silu", gated=True, gate_limit=1.25, gate_alpha=1.702, up_offset=1.0)
INTERLEAVED = FUSED | CLAMPED | dict(interleaved=True, layout="row-row")
BLOCKWISE = dict(a=E4M3, blockwise=True)


# Inputs


def ends(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def grouped_inputs(
    form, sizes, device, *, tail=None, m=M, n=N, k=K, a=BF16, b=None, layout=LAYOUTS[0], bias=None, gather=None,
    row_weight=None, blockwise=False, integers=False, seed=0, **options,
):  # fmt: skip
    """Stacked groups, scaled so that the product and the bias are of order one. FP8 operands come with scales.

    `sizes` and then `tail`, which belongs to no group, make up the dimension that the offsets cut. By default the
    tail ends on a multiple of 16. In 3Dx3D all groups are about as large as the largest. `a`, `b`, `bias`, `gather`
    and `row_weight` are dtypes, and `options` pass through. `blockwise` is for FP8 and a 3D `b`.
    """
    rng = torch.Generator().manual_seed(seed)
    groups = len(sizes)
    extent = sum(sizes) + (16 - sum(sizes) % 16 if tail is None else tail)
    rows = extent if gather is None else extent // 3 + 2
    batch_rows = math.ceil(max(sizes, default=0) / 8) * 8
    shape_a, shape_b, scales_a, scales_b = {
        "2Dx3D": ((rows, k), (groups, k, n), (rows,), (groups, n)),
        "3Dx3D": ((groups, batch_rows, k), (groups, k, n), (groups, batch_rows), (groups, n)),
        "3Dx2D": ((groups, m, k), (k, extent), (groups, m), (extent,)),
        "2Dx2D": ((m, extent), (extent, n), (groups * m,), (groups * n,)),
    }[form]
    factor = max(max(sizes, default=0) if form == "2Dx2D" else k, 1) ** -0.25
    inputs = {}
    for name, shape, dtype, major in zip("ab", (shape_a, shape_b), (a, b or a), layout.split("-"), strict=True):
        values = torch.randint(-2, 3, shape, generator=rng).float() if integers else torch.randn(shape, generator=rng)
        values = values * factor if dtype in (BF16, FP16) and not integers else values
        inputs[name] = (values if major == "row" else values.mT.contiguous().mT).to(dtype)
    if form != "3Dx3D":
        inputs["offs"] = ends(sizes)
    if blockwise:
        inputs["scale_a"] = block_scales((*shape_a[:-1], blocks(k)), rng) * factor
        inputs["scale_b"] = block_scales((groups, blocks(k), blocks(n)), rng) * factor
    elif a in (E4M3, E5M2):
        for name, shape in (("scale_a", scales_a), ("scale_b", scales_b)):
            inputs[name] = (0.5 + torch.rand(shape, generator=rng)) * factor
    if bias is not None:
        inputs["bias"] = torch.randn(groups, n, generator=rng).to(bias)
    if gather is not None:
        inputs["gather"] = torch.randint(rows, (extent,), generator=rng).to(gather)
    if row_weight is not None:
        inputs["row_weight"] = (0.5 + torch.rand(extent, generator=rng)).to(row_weight)
    return to_device(inputs | options, device)


def list_inputs(shapes, device, *, seed=0, **options):
    """Lists of separate tensors, an entry for each `(m, n, k)`. The options are those of `grouped_inputs`."""
    groups = [
        grouped_inputs("2Dx3D", [m], "cpu", tail=0, n=n, k=k, seed=1000 * seed + index, **options)
        for index, (m, n, k) in enumerate(shapes)
    ]
    inputs = {name: value for name, value in groups[0].items() if name != "offs"}
    for name in inputs.keys() & {"a", "b", "scale_a", "scale_b", "bias"}:
        inputs[name] = [(group[name] if name in ("a", "scale_a") else group[name][0]).to(device) for group in groups]
    return inputs


# The oracle


def spans(offs, extent):
    end = 0
    for offset in offs.tolist():
        start, end = end, min(max(end, offset), extent)
        yield slice(start, end)


def grouped_oracle(**inputs):
    """One group at a time. Its value can be differentiated, if the operands are given in float64."""
    return _stacked_oracle(**to_device(inputs, "cpu"))


def list_oracle(a, b, scale_a=None, scale_b=None, bias=None, out_dtype=None, **options):
    lists = [[None] * len(a) if each is None else [x.cpu() for x in each] for each in (a, b, scale_a, scale_b, bias)]
    return [_group_oracle(*group, **options) for group in zip(*lists, strict=True)]


def _stacked_oracle(
    a, b, offs=None, scale_a=None, scale_b=None, bias=None, gather=None, row_weight=None, out_dtype=None, **options
):
    form = f"{a.ndim}Dx{b.ndim}D"
    groups = len(a if offs is None else offs)
    m, k, n = a.shape[-2], a.shape[-1], b.shape[-1]
    if scale_a is not None and (scale_a.ndim, scale_b.shape) != (a.ndim, (groups, blocks(k), blocks(n))):
        scale_a = _full(scale_a, (m,) if form == "2Dx3D" else (groups, m))
        scale_b = _full(scale_b, (n,) if form == "3Dx2D" else (groups, n))
    if gather is not None:
        index = [i % m if -m <= i < m else m for i in gather.tolist()]
        a = torch.cat([a.double(), torch.zeros(1, k)])[index].to(a.dtype)
        scale_a = None if scale_a is None else torch.cat([scale_a, torch.ones(1, *scale_a.shape[1:])])[index]
        m = len(index)
    shape = output_shape(dict(a=a, b=b, offs=offs, **options))
    out = Expected(torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.float64))
    every = slice(None)
    cuts = [every] * groups if offs is None else spans(offs, {"2Dx3D": m, "3Dx2D": n, "2Dx2D": k}[form])
    for g, cut in enumerate(cuts):
        if cut is not every and cut.start == cut.stop:
            continue
        in_a, in_b, in_scale_a, in_scale_b, in_out = {
            "2Dx3D": (cut, g, cut, g, cut),
            "3Dx3D": (g, g, g, g, g),
            "3Dx2D": (g, (every, cut), g, cut, (every, cut)),
            "2Dx2D": ((every, cut), cut, g, g, g),
        }[form]
        scales = (None, None) if scale_a is None else (scale_a[in_scale_a], scale_b[in_scale_b])
        part = _group_oracle(a[in_a], b[in_b], *scales, None if bias is None else bias[g], **options)
        if row_weight is not None:
            part = _times(part, Expected(row_weight[cut, None].double(), 0))
        out.value[in_out], out.slack[in_out] = part.value, part.slack
    return out


def _group_oracle(a, b, scale_a, scale_b, bias, activation=None, gated=False, fast_accum=False, **gate):
    if scale_a is not None:
        sums = scaled_mm_oracle(a, b, scale_a, scale_b, bias, fast_accum=fast_accum)
    else:
        a, b, bias = a.double(), b.double(), torch.zeros(()) if bias is None else bias.double()
        # The products are exact. The tensor cores cut their running sum to fp32, where other hardware rounds it.
        summing = math.sqrt(a.shape[1] + 16) * 2.0**-22 * (a.abs() @ b.abs())
        sums = Expected(a @ b + bias, summing + FP32_STEPS * bias.abs())
    return _gated(sums, activation, **gate) if gated else _activated(sums, activation)


def _activated(x, activation, alpha=None):
    if activation is None:
        return x
    value = ACTIVATIONS[activation](x.value) if alpha is None else x.value / (1 + (-alpha * x.value).exp())
    return Expected(value, 1.13 * x.slack + FP32_STEPS * x.value.abs())  # No activation is steeper than gelu's 1.13.


def _gated(sums, activation, interleaved=False, gate_limit=None, gate_alpha=None, up_offset=None):
    half = sums.value.shape[1] // 2
    gate, up = (sums[:, ::2], sums[:, 1::2]) if interleaved else (sums[:, :half], sums[:, half:])
    if gate_limit is not None:
        gate = Expected(gate.value.clamp(max=gate_limit), gate.slack)
        up = Expected(up.value.clamp(-gate_limit, gate_limit), up.slack)
    if up_offset is not None:
        up = Expected(up.value + up_offset, up.slack + FP32_STEPS * abs(up_offset))
    return _times(_activated(gate, activation, gate_alpha), up)


def _times(x, y):
    value = x.value * y.value
    return Expected(value, x.slack * (y.value.abs() + y.slack) + x.value.abs() * y.slack + FP32_STEPS * value.abs())


def _full(scale, shape):
    return scale.flatten().expand(shape) if scale.numel() == 1 else scale.reshape(shape)


# Running and judging


def output_shape(inputs):
    a, b, offs, gather = (inputs.get(name) for name in ("a", "b", "offs", "gather"))
    matrix = (a.shape[-2] if gather is None else len(gather), b.shape[-1] // (2 if inputs.get("gated") else 1))
    return (len(a if offs is None else offs), *matrix) if a.ndim == b.ndim else matrix


def assert_matches_with_nan(actual, expected, what="output"):
    """NaN must be exactly where the oracle has it, and everything else must match."""
    actual, is_nan = actual.cpu(), expected.value.isnan()
    assert actual[is_nan].isnan().all()
    known = Expected(expected.value.masked_fill(is_nan, 0), expected.slack.masked_fill(is_nan, 0))
    assert_matches(actual.masked_fill(is_nan, 0), known, what)


def check_grouped(inputs, run=stacked_into, out_strides=None, out_offset=0):
    """Runs the op into a guarded output, and judges it."""
    arguments, a = dict(inputs), inputs["a"]
    dtype = arguments.pop("out_dtype", _default_dtype(a))
    out = Guarded(output_shape(inputs), dtype, a.device, out_strides, out_offset)
    run(out.tensor, **arguments)
    out.assert_intact()
    assert_matches_with_nan(out.tensor, grouped_oracle(**inputs))
    return out.tensor


def check_list(inputs, run=list_into, out_padding=0):
    arguments, first = dict(inputs), inputs["a"][0]
    dtype = arguments.pop("out_dtype", _default_dtype(first))
    expected = list_oracle(**inputs)
    shapes = [each.value.shape for each in expected]
    outs = [Guarded(shape, dtype, first.device, (shape[1] + out_padding, 1)) for shape in shapes]
    lists = {name: [] for name in ("scale_a", "scale_b", "bias")}
    run(outs[0].tensor, [out.tensor for out in outs[1:]], **lists | arguments)
    for index, (out, wanted) in enumerate(zip(outs, expected, strict=True)):
        out.assert_intact()
        assert_matches_with_nan(out.tensor, wanted, f"group {index}")
    return [out.tensor for out in outs]


def scratch_bytes(function):
    """The most GPU memory that a call takes beside its result."""
    gc.collect()  # What is collected during the call would count as its scratch.
    torch.cuda.reset_peak_memory_stats()
    result = function()
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    del result
    return peak - held


def _default_dtype(a):
    return FP16 if a.dtype == FP16 else BF16
