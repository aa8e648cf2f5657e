"""Weights in every encoding, float64 oracles, and checks of the three ops that multiply by them.

    check_dense("cuda", "mxfp4", m=7, n=272, k=384)

The oracle decodes the plain codes itself. Each check takes `run=`, a stand-in for the op's `run_into`.
"""

import math
from typing import NamedTuple

import torch

from cutlass_ops import pack_weight, stack_weights
from cutlass_ops.kernels.gemm.formats.nf4 import NF4
from cutlass_ops.ops import fused_grouped_mm, fused_mixed_mm, fused_mm, grouped_mixed_mm, mixed_mm
from tests import fused, grouped
from tests.helpers import BF16, E4M3, FP32, FP32_STEPS, Expected, Guarded, assert_matches, epilogue_oracle

# The encoding, the bits, the group (0 is all of K), and the dtype of the zeros.
KINDS = {
    "int4": ("int", 4, 128, torch.int16),
    "int4-32": ("int", 4, 32, None),
    "int8": ("int", 8, 0, None),
    "mxfp4": ("mxfp4", 4, 32, None),
    "nvfp4": ("nvfp4", 4, 16, None),
    "nf4": ("nf4", 4, 64, None),
    "fp8": ("fp8", 8, 0, None),
    "fp8-128": ("fp8", 8, 128, None),
    "tinygemm": ("tinygemm", 4, 64, None),
}


class Made(NamedTuple):
    packed: object
    inner: torch.Tensor  # [K, N] in float64: what a kernel rounds to the dtype of `a`
    after: torch.Tensor  # [1, N]: what it scales the sums by

    @property
    def exact(self):
        return self.inner * self.after


def e2m1(codes):
    exponent, fraction = (codes >> 1 & 3).double(), (codes & 1) / 2
    return torch.where(exponent == 0, fraction, (1 + fraction) * 2 ** (exponent - 1)) * (1 - 2 * (codes >> 3).double())


def make_weight(kind, k, n, device, seed=0, dtype=BF16):
    """It takes every code, and is scaled so that a product is of order one."""
    encoding, bits, group, zero_dtype = KINDS[kind]
    rng, shape = torch.Generator().manual_seed(seed), (k // group if group else 1, n)
    q = torch.randint(2**bits, (k, n), generator=rng, dtype=torch.uint8)
    size = 2 ** (3 * torch.rand(shape, generator=rng) - math.log2(max(k, 1)) / 2 - 2)
    zeros, extra, after = None, {}, torch.ones(1, n)
    if encoding == "int":
        q = q if zero_dtype else (q.short() - 2 ** (bits - 1)).to(torch.int8)
        zeros = torch.randint(2**bits, shape, generator=rng).to(zero_dtype) if zero_dtype else None
        values, scales = q.double(), (size * 2 ** (2 - bits)).to(dtype)
    elif encoding == "fp8":
        q = q.where(q & 0x7F != 0x7F, 0).view(E4M3)
        values, scales = q.double(), size / 64
    elif encoding == "tinygemm":
        values, scales = q.double() - 8, (size / 4).bfloat16()
    elif encoding == "nf4":
        values, scales = torch.tensor(NF4.values).double()[q.long()], size * 2
    elif encoding == "mxfp4":
        values, scales = e2m1(q), (size.log2() + 126).to(torch.uint8)
    else:
        values, scales = e2m1(q), torch.randint(0x7F, shape, generator=rng, dtype=torch.uint8).view(E4M3)
        after = size[:1] / 128
        extra = {"column_scales": after[0].to(device)}
    factors = 2 ** (scales.double() - 127) if encoding == "mxfp4" else scales.double()
    if len(factors) == 1 and encoding not in ("mxfp4", "nvfp4", "tinygemm"):
        factors, after = torch.ones_like(factors), factors
    by_row = torch.arange(k) // (group or max(k, 1))
    inner = (values - (0 if zeros is None else zeros[by_row])) * factors[by_row]
    if encoding == "tinygemm":
        offsets = (scales * torch.randn(shape, generator=rng)).bfloat16()
        inner, scales = inner + offsets[by_row], torch.stack([scales, offsets], -1).view(torch.int32)[..., 0]
    tensors = (x if x is None else x.to(device) for x in (q, scales, zeros))
    return Made(pack_weight(*tensors, bits=bits, encoding=encoding, **extra), inner, after.double())


def normal(shape, dtype, device, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def product(a, weight, bias=None):
    """As `tests.mixed.mixed_oracle`: each weight may be rounded to the dtype of `a`."""
    inner, rounding = weight.inner, torch.finfo(a.dtype).eps / 2
    error, a = inner.to(a.dtype).double() - inner, a.cpu().double()
    sums = a @ inner
    slack = (a @ error).abs() + 4 * rounding * (a.square() @ (inner * (error != 0)).square()).sqrt()
    slack = slack + math.sqrt(len(inner) + 16) * 2.0**-22 * (a.abs() @ inner.abs()) + FP32_STEPS * sums.abs()
    return epilogue_oracle(Expected(sums * weight.after, slack * weight.after), bias if bias is None else bias.cpu())


def judge(run, expected, a, **arguments):
    out = Guarded(expected.value.shape, arguments.get("out_dtype") or a.dtype, a.device)
    run(out.tensor, a=a, **arguments)
    out.assert_intact()
    assert_matches(out.tensor.cpu(), expected)
    return out.tensor


def check_dense(device, kind, m=7, n=272, k=384, dtype=BF16, run=mixed_mm.OPERATOR.run_into):
    a, weight = normal((m, k), dtype, device, 1), make_weight(kind, k, n, device, 2, dtype)
    bias = normal(n, FP32, device, 3)
    judge(run, product(a, weight, bias), a, **weight.packed.operand._asdict(), bias=bias)


def check_fused(
    device, kind, form, m=7, ns=(272, 48, 136), k=384, dtype=BF16, run=fused_mixed_mm.OPERATOR.run_into, make_rows=None
):
    """`form` is "merged", "gated" or "residual". `make_rows` gives `a` for the op's other arguments."""
    ns = {"merged": ns, "gated": ns[:1] * 2, "residual": ns[:1]}[form]
    weights = [make_weight(kind, k, n, device, 2 + i, dtype) for i, n in enumerate(ns)]
    given = weights[0].packed.operand._asdict()
    for name in ("data", "scales", "zeros", "column_scales"):
        given[name] = [] if given[name] is None else [getattr(weight.packed, name) for weight in weights]
    given["biases"] = [None if i == 1 else normal(n, dtype, device, 9 + i) for i, n in enumerate(ns)]
    if form == "gated":
        given |= {"activation": "silu", "gated": True}
    elif form == "residual":
        given["residual"] = normal((m, ns[0]), dtype, device, 20)
    a = make_rows(**given) if make_rows else normal((m, k), dtype, device, 1)
    parts = [product(a, *each) for each in zip(weights, given["biases"], strict=True)]
    expected = Expected(torch.cat([x.value for x in parts], 1), torch.cat([x.slack for x in parts], 1))
    if form == "gated":
        expected = grouped._gated(expected, "silu")
    elif form == "residual":
        expected = epilogue_oracle(expected, residual=given["residual"].cpu())
    judge(run, expected, a, **given)


EXPERT_FORMS = {
    "biased": dict(bias=FP32),
    "down": dict(bias=BF16, row_weight=FP32),
    "up": dict(gather=torch.int64, gated=True, activation="silu"),
    "gpt-oss": dict(gather=torch.int64, bias=BF16, interleaved=True, **grouped.CLAMPED),
}


def experts_inputs(device, kind, form, sizes=grouped.FEW, n=288, k=384, dtype=BF16, lost=3):
    """Returns the arguments of `grouped_mm`, and what it should give. The last `lost` rows belong to no group."""
    options, m = dict(EXPERT_FORMS[form]), sum(sizes) + lost
    weights = [make_weight(kind, k, n, device, 2 + i, dtype) for i in range(len(sizes))]
    rows = a = normal((m // 3 + 2 if "gather" in options else m, k), dtype, device, 1)
    if "gather" in options:
        options["gather"] = torch.randint(len(a), (m,), generator=torch.Generator().manual_seed(0)).to(device)
        rows = a[options["gather"]]
    for name, shape in (("bias", (len(sizes), n)), ("row_weight", (m,))):
        if name in options:
            options[name] = normal(shape, options[name], device, 30)
    gate = {name: x for name, x in options.items() if name in (*grouped.CLAMPED, "interleaved") and name != "gated"}
    expected = Expected(*torch.zeros(2, m, n // 2 if gate else n, dtype=torch.float64))
    for i, span in enumerate(grouped.spans(grouped.ends(sizes), m)):
        part = product(rows[span], weights[i], options["bias"][i] if "bias" in options else None)
        part = grouped._gated(part, **gate) if gate else part
        if "row_weight" in options:
            part = grouped._times(part, Expected(options["row_weight"][span, None].cpu().double(), 0))
        expected.value[span], expected.slack[span] = part.value, part.slack
    stack = stack_weights([weight.packed for weight in weights])
    return dict(a=a, b=stack, offs=grouped.ends(sizes, device), **options), expected


def check_experts(device, kind, form, run=grouped_mixed_mm.OPERATOR.run_into, **sizes):
    inputs, expected = experts_inputs(device, kind, form, **sizes)
    judge(run, expected, **inputs.pop("b").operand._asdict(), **inputs)


def check_after_norm(device, kind, form, m=1, k=1024, **sizes):
    """The product of `fused_mm` is judged on the rows that it returns."""
    x, norm_weight = normal((m, k), BF16, device, 5), normal(k, BF16, device, 6)

    def call(data, scales, **others):
        return fused.run(fused_mm, dict(x=x, bs=data, scales_b=scales, norm_weight=norm_weight, **others), "stream")

    def run(out, a, **arguments):
        out.copy_(call(**arguments)[0])

    rows = []
    check_fused(
        device, kind, form, m, k=k, **sizes, run=run, make_rows=lambda **x: rows.append(call(**x)[1]) or rows[0]
    )
    torch.testing.assert_close(rows[0], torch.rms_norm(x.float(), [k], norm_weight.float(), 1e-6).to(BF16))


def check_combined(device, kind, sizes, choices, n=288, k=384):
    """`fused_grouped_mm` adds up rows that it has rounded to bf16."""
    inputs, rows = experts_inputs(device, kind, "biased", sizes, n, k, lost=-sum(sizes) % choices)
    places = torch.randperm(len(inputs["a"]), generator=torch.Generator().manual_seed(0)).view(-1, choices)
    weights, residual = normal(places.shape, FP32, "cpu", 7), normal((len(places), n), BF16, "cpu", 8)
    terms, slack = (x[places] * weights[..., None] for x in (rows.value, rows.slack + 2**-8 * rows.value.abs()))
    stack = inputs.pop("b").operand._asdict()
    inputs |= {"b": stack.pop("data"), "scale_b": stack.pop("scales"), **stack}
    inputs |= {"places": places.to(device), "weights": weights.to(device), "residual": residual.to(device)}
    expected = Expected(terms.sum(1) + residual, slack.abs().sum(1) + FP32_STEPS * residual.abs())
    for overlap in ("", "stream"):
        judge(fused_grouped_mm.OPERATOR.run_into, expected, **inputs, overlap=overlap)
