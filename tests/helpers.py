"""Inputs, float64 oracles and checks for the ops.

Inputs are dicts of the public function's arguments. They are drawn on the CPU from a seed, so a failure on a GPU
can be reproduced anywhere. The oracles share no code with the package.

    check_scaled_mm(scaled_mm_inputs(7, 96, 512, "cuda", bias=torch.float32, activation="silu"))
    check_scaled_mm(scaled_mm_inputs(7, 96, 512, "cuda", a=INT8, b=INT8, azp="row"))
    check_scaled_mm(scaled_mm_inputs(7, 96, 512, "cuda", scale_a="block", scale_b="block"))
    check_attention(attention_inputs("cuda", lengths=[5, 300], page_size=16, window=64))

All take `run=`, a stand-in for the op's `run_into`, to test one chosen config.
"""

import math
import re
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from cutlass_ops.ops.operator import OPERATORS

attention_into = OPERATORS["decode_attention"].run_into
scaled_mm_into = OPERATORS["scaled_mm"].run_into

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
INT8, INT32 = torch.int8, torch.int32
ROWS = (1, 7, 33, 64, 129, 300)  # on both sides of each size at which a matmul changes its tile
NAN_BYTE = 0xFF  # All ones is NaN in every float dtype above.


def case_name(value):
    """A test id that spells out its parameters, for `ids=`."""
    if isinstance(value, dict):
        return ",".join(f"{key}={case_name(item)}" for key, item in value.items()) or "plain"
    if isinstance(value, (tuple, list)):
        return "x".join(map(case_name, value))
    if isinstance(value, torch.Tensor):
        return f"{case_name(value.dtype)}({case_name(value.shape)})"
    return str(value).removeprefix("torch.")


# Judging a result


@dataclass
class Expected:
    """The exact result in float64, and the error that the arithmetic may leave in each element before the cast."""

    value: torch.Tensor
    slack: torch.Tensor

    def __getitem__(self, index):
        return Expected(self.value[index], self.slack[index])


def excess(actual, expected):
    """Each element's error as a multiple of what is allowed: the slack, and one rounding to the output's dtype."""
    assert actual.shape == expected.value.shape
    info = torch.finfo(actual.dtype)
    value, got = expected.value, actual.to(expected.value.device).float().double()
    allowed = expected.slack + info.eps / 2 * (value.abs() + expected.slack).clamp(min=info.smallest_normal)
    ratio = ((got - value).abs() / allowed).nan_to_num(nan=math.inf, posinf=math.inf)
    return ratio.where(got != value, 0)


def assert_matches(actual, expected, what="output"):
    """Every element of every row is judged, and the worst row is named."""
    ratio = excess(actual, expected)
    if ratio.numel() == 0 or ratio.max() <= 1:
        return
    worst = tuple(int(i) for i in torch.unravel_index(ratio.argmax().cpu(), ratio.shape))
    wrong = (ratio > 1).nonzero()
    raise AssertionError(
        f"{what} {list(actual.shape)}: worst row {list(worst[:-1])}, column {worst[-1]}: "
        f"{actual[worst].float().item():.6g} for {expected.value[worst].item():.6g}, "
        f"{ratio[worst].item():.3g} times the allowed error. {len(wrong)} of {ratio.numel()} are wrong, "
        f"within {wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}; {int(actual.float().isnan().sum())} are NaN"
    )


def assert_differs(actual, expected):
    """The result would clearly fail `assert_matches`, so that check can tell the two apart."""
    assert not actual.float().isnan().any()
    assert excess(actual, expected).max() > 2


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(first, second):
    if isinstance(first, tuple):
        return all(same_bits(*pair) for pair in zip(first, second, strict=True))
    return first.dtype == second.dtype and torch.equal(bits(first), bits(second))


def assert_refused(function, inputs, name, error, cause=""):
    """The error names the argument, what came and what is accepted, and mentions `cause`."""
    with pytest.raises(error, match=rf"^{re.escape(name)} (is|has|was) .+; it must be .+") as caught:
        function(**inputs)
    assert cause in str(caught.value)


def assert_passes_opcheck(op, inputs):
    arguments = tuple(inputs.get(argument.name, argument.default_value) for argument in op._schema.arguments)
    # The schema test looks for mutation with allclose, which PyTorch lacks for FP8.
    with mock.patch.object(torch, "allclose", lambda first, second, **_: same_bits(first, second)):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def blank(dtype, *shape):
    return torch.zeros(shape).to(dtype)


# Memory


class Guarded:
    """An output full of NaN, with guard bytes before it, after it and in any gaps that its strides leave."""

    MARGIN = 1 << 16
    GUARD_BYTE = 0xA5

    def __init__(self, shape, dtype, device, strides=None, offset=0):
        strides = strides or torch.empty(shape, device="meta").stride()
        size = (_span(shape, strides) + offset) * dtype.itemsize + 2 * self.MARGIN
        self._bytes = torch.full((size,), self.GUARD_BYTE, dtype=torch.uint8, device=device)
        self._view = lambda buffer: buffer.view(dtype).as_strided(
            shape, strides, self.MARGIN // dtype.itemsize + offset
        )
        self.tensor = self._view(self._bytes)
        _fill_nan(self.tensor)
        self._before = self._bytes.clone()

    def assert_intact(self):
        after = self._bytes.clone()
        _fill_nan(self._view(after))
        touched = (after != self._before).nonzero().flatten() - self.MARGIN
        assert len(touched) == 0, f"{len(touched)} bytes written outside the output, first at {int(touched[0])}"


def restride(tensor, strides=None, offset=0):
    """The same values with other strides, `offset` elements past an aligned address. All around them lies NaN."""
    strides = strides or tensor.stride()
    size = (offset + _span(tensor.shape, strides)) * tensor.element_size() + 4096
    buffer = torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=tensor.device)
    if tensor.dtype == torch.bool:
        buffer.fill_(1)
    view = buffer.view(tensor.dtype).as_strided(tensor.shape, strides, offset)
    bits(view).copy_(bits(tensor))
    return view


def poison(tensor, where):
    """A copy with NaN wherever `where` holds."""
    result = tensor.clone()
    bits(result).masked_fill_(where, NAN_BYTE if tensor.element_size() == 1 else -1)
    return result


def reversed_strides(tensor):
    """The same values with the first dimension innermost."""
    return restride(tensor, torch.empty(tensor.shape[::-1], device="meta").stride()[::-1])


def to_device(inputs, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}


def _span(shape, strides):
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _fill_nan(tensor):
    bits(tensor).fill_(NAN_BYTE if tensor.element_size() == 1 else -1)


# scaled_mm

FP32_STEPS = 2.0**-20  # A few fp32 roundings, and the hardware's exponential and reciprocal.
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def blocks(size):
    return math.ceil(size / 128)


def block_scales(shape, rng):
    """Of order one, and so unlike each other that a neighbour's scale gives a clearly wrong result."""
    return 2 ** (3 * torch.rand(shape, generator=rng) - 2)


def scaled_mm_inputs(
    m, n, k, device, *, a=E4M3, b=E4M3, scale_a="row", scale_b="column", bias=None, residual=None, out_scale=None,
    azp=None, integers=False, seed=0, **options,
):  # fmt: skip
    """Operands in the fast layout, scaled so that the product, the bias and the residual are all of order one.

    `a`, `b`, `bias` and `residual` are dtypes, a scale may be "tensor" or "block", `azp` is "row" or "tensor", and
    `options` pass through. With `integers` the tensor cores lose nothing, so the check is as tight as fp32 in either
    accumulation mode. int8 operands take every value.
    """
    rng = torch.Generator().manual_seed(seed)

    def operand(rows):
        if a == INT8:
            return torch.randint(-128, 128, (rows, k), generator=rng)
        return torch.randint(-2, 3, (rows, k), generator=rng) if integers else torch.randn(rows, k, generator=rng)

    def scale(*shape):
        return (0.5 + torch.rand(shape, generator=rng)) * max(k, 1) ** -0.25 / (74 if a == INT8 else 1)

    inputs = dict(
        a=operand(m).float().to(a),
        b=operand(n).float().to(b).T,
        scale_a={"row": scale(m, 1), "tensor": scale(), "block": None}[scale_a],
        scale_b={"column": scale(1, n), "tensor": scale(), "block": None}[scale_b],
    )
    for name, kind, shape in (("scale_a", scale_a, (m, blocks(k))), ("scale_b", scale_b, (blocks(k), blocks(n)))):
        if kind == "block":
            inputs[name] = block_scales(shape, rng) * max(k, 1) ** -0.25
    if azp is not None:
        inputs["azp"] = torch.randint(-128, 128, {"row": (m, 1), "tensor": ()}[azp], generator=rng).int()
        inputs["azp_adj"] = inputs["b"].sum(0, keepdim=True, dtype=torch.int32)
    if bias is not None:
        inputs["bias"] = torch.randn(n, generator=rng).to(bias)
    if residual is not None:
        inputs["residual"] = torch.randn(m, n, generator=rng).to(residual)
    if out_scale is not None:
        inputs["out_scale"] = torch.tensor(float(out_scale))
    return to_device(inputs | options, device)


def scaled_mm_oracle(
    a, b, scale_a, scale_b, bias=None, activation=None, residual=None, out_dtype=BF16, out_scale=None, fast_accum=False,
    azp=None, azp_adj=None,
):  # fmt: skip
    (m, k), n = a.shape, b.shape[1]
    if azp is None and scale_a.shape == (m, blocks(k)) and scale_b.shape == (blocks(k), blocks(n)):
        value, slack = torch.zeros(2, m, n, dtype=torch.float64, device=a.device)
        block_of_column = torch.arange(n, device=a.device) // 128
        for i in range(blocks(k)):
            span = slice(128 * i, 128 * (i + 1))
            part = _scaled_product(a[:, span], b[span], scale_a[:, i], scale_b[i, block_of_column], fast_accum)
            value, slack = value + part.value, slack + part.slack
        product = Expected(value, slack)
    else:
        product = _scaled_product(a, b, scale_a, scale_b, fast_accum, azp, azp_adj)
    return epilogue_oracle(product, bias, activation, residual, out_dtype, out_scale)


def _scaled_product(a, b, scale_a, scale_b, fast_accum, azp=None, azp_adj=None):
    is_exact = a.dtype == INT8
    a, b = a.float().double(), b.float().double()
    scale = scale_a.double().reshape(scale_a.numel(), 1) * scale_b.double().reshape(1, scale_b.numel())
    product = a @ b if azp is None else a @ b - azp.double().reshape(azp.numel(), 1) * azp_adj.double()
    typical_sum = (a.square() @ b.square()).sqrt() + product.abs()
    value = product * scale
    slack = typical_sum * scale.abs() * (0 if is_exact else _accumulation_error(a, b, fast_accum))
    return Expected(value, slack + FP32_STEPS * value.abs())


def epilogue_oracle(product, bias=None, activation=None, residual=None, out_dtype=BF16, out_scale=None):
    value, slack = product.value, product.slack
    if bias is not None:
        value = value + bias.double()
        slack = slack + FP32_STEPS * bias.double().abs()
    if activation is not None:
        slack = 1.13 * slack + FP32_STEPS * value.abs()  # No activation is steeper than gelu's 1.13.
        value = ACTIVATIONS[activation](value)
    if residual is not None:
        value = value + residual.double()
        slack = slack + FP32_STEPS * residual.double().abs()
    if out_scale is not None:
        value, slack = value / out_scale.item(), slack / abs(out_scale.item())
    if out_dtype in (E4M3, E5M2):
        value = value.clamp(-torch.finfo(out_dtype).max, torch.finfo(out_dtype).max)
    return Expected(value, slack)


def _accumulation_error(a, b, fast_accum):
    """The error of an FP8 dot product, relative to the typical size of its partial sums.

    Hopper's tensor cores cut each term to 13 bits below the largest one or the running sum. Those errors add up as
    a random walk until the sum moves to fp32: after 128 terms, or never with fast accumulation. The factor 2 covers
    the tail over millions of elements. Small integers lose no bit.
    """
    is_whole = all(bool((x == x.round()).all()) for x in (a, b))
    if is_whole and bool((a.abs() @ b.abs() < 2**13).all()):
        return 0.0
    terms = a.shape[1] if fast_accum else min(a.shape[1], 128)
    return 2 * math.sqrt(terms) * 2.0**-13


def run_scaled_mm(inputs, run=scaled_mm_into, out_strides=None, out_offset=0):
    """Runs the op into a guarded output."""
    a, b = inputs["a"], inputs["b"]
    out = Guarded((a.shape[0], b.shape[1]), inputs.get("out_dtype", BF16), a.device, out_strides, out_offset)
    run(out.tensor, **inputs)
    out.assert_intact()
    return out.tensor


def check_scaled_mm(inputs, **how):
    out = run_scaled_mm(inputs, **how)
    assert_matches(out, scaled_mm_oracle(**inputs))
    return out


# Attention


def as_mask(keep, kind):
    return keep if kind == torch.bool else torch.where(keep, 0.0, -math.inf).to(kind)


def tokens_before_heads(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _padded(x, extra):
    return restride(x, torch.empty(*x.shape[:-1], x.shape[-1] + extra, device="meta").stride())


VIEWS = {
    "tokens-before-heads": tokens_before_heads,
    "heads-outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "padded-rows": lambda x: _padded(x, 8),
    "odd-row-stride": lambda x: _padded(x, 3),
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: restride(x, offset=1),
    "broadcast-batch": lambda x: x[:1].expand_as(x),
    "broadcast-heads": lambda x: x[:, :1].expand_as(x),
}


def attention_inputs(
    device, *, batch=None, heads=8, kv_heads=2, queries=1, capacity=384, head_size=128, dtype=BF16, cache=None,
    lengths=None, page_size=None, mask=None, mask_shape=None, sinks=None, k_scale=None, v_scale=None,
    index_dtype=torch.int32, value_size=None, seed=0, **options,
):  # fmt: skip
    """Random tensors. Slots past a sequence's length hold NaN, and so do the pool's unused pages.

    `cache`, `mask` and `sinks` are dtypes, a scale is "tensor" or "head", and `options` pass through. A mask drops
    about a third of the keys. With `page_size`, the pages are shuffled.
    """
    rng = torch.Generator().manual_seed(seed)
    if batch is None:
        batch = 3 if lengths is None else len(lengths)
    if page_size is not None:
        capacity = math.ceil(capacity / page_size) * page_size
    inputs = {"q": torch.randn(batch, heads, queries, head_size, generator=rng).to(dtype)}
    for name in "kv":
        inputs[name] = torch.randn(batch, kv_heads, capacity, head_size, generator=rng).to(cache or dtype)
    if lengths is not None:
        inputs["seqlens"] = torch.tensor(lengths, dtype=index_dtype)
        unused = torch.arange(capacity).view(-1, 1) >= inputs["seqlens"].view(batch, 1, 1, 1)
        inputs |= {name: poison(inputs[name], unused) for name in "kv"}
    if mask is not None:
        shape = (batch, 1, queries, capacity) if mask_shape is None else mask_shape
        keep = torch.rand(shape, generator=rng) > 1 / 3
        added = torch.randn(shape, generator=rng).where(keep, -math.inf)
        inputs["mask"] = keep if mask == torch.bool else added.to(mask)
    if sinks is not None:
        inputs["sinks"] = (4 + torch.randn(heads, generator=rng)).to(sinks)
    for name, kind in (("k_scale", k_scale), ("v_scale", v_scale)):
        if kind is not None:
            inputs[name] = 1.25 + torch.rand({"tensor": (), "head": (kv_heads,)}[kind], generator=rng)
    if page_size is not None:
        pages = capacity // page_size
        table = torch.randperm(batch * pages + 2, generator=rng)[: batch * pages]
        for name in "kv":
            pool = torch.empty(batch * pages + 2, kv_heads, page_size, head_size, dtype=inputs[name].dtype)
            _fill_nan(pool)
            bits(pool)[table] = bits(inputs[name]).unflatten(2, (pages, page_size)).transpose(1, 2).flatten(0, 1)
            inputs[name] = pool
        inputs["page_table"] = table.view(batch, pages).to(index_dtype)
    if value_size is not None:
        inputs["v"] = inputs["v"][..., :value_size].contiguous()
    return to_device(inputs | options, device)


def attention_oracle(
    q, k, v, seqlens=None, mask=None, page_table=None, scale=None, window=None, causal=None, softcap=None, sinks=None,
    k_scale=None, v_scale=None, num_splits=None, return_lse=False, factors=None,
):  # fmt: skip
    """The expected output and log-sum-exp, one sequence at a time. `factors` multiply the weights, as dropout does."""
    batch, heads, queries, head_size = q.shape
    kv_heads = k.shape[1]
    capacity = k.shape[2] * (1 if page_table is None else page_table.shape[1])
    lengths = [capacity] * batch if seqlens is None else [min(max(n, 0), capacity) for n in seqlens.tolist()]
    scale = 1 / math.sqrt(head_size) if scale is None else scale
    causal = (seqlens is not None or window is not None) if causal is None else causal
    out = Expected(*torch.zeros(2, *q.shape[:3], v.shape[3], dtype=torch.float64, device=q.device))
    lse = Expected(*torch.zeros(2, *q.shape[:3], dtype=torch.float64, device=q.device))
    sink = torch.full((heads,), -math.inf, device=q.device) if sinks is None else sinks
    sink = sink.double().view(heads, 1)
    rounding = torch.finfo(q.dtype).eps / 2

    for i, length in enumerate(lengths):
        keys, values = (
            _sequence(cache, i, length, page_table, factor).repeat_interleave(heads // kv_heads, dim=0)
            for cache, factor in ((k, k_scale), (v, v_scale))
        )
        logits = scale * q[i].double() @ keys.mT
        if softcap is not None:
            logits = (logits / softcap).tanh() * softcap
        seen = torch.ones(heads, queries, length, dtype=torch.bool, device=q.device)
        if causal:
            seen = seen.tril(length - queries)
        if window is not None and window < length:
            seen = seen.triu(length - queries - window + 1)
        if mask is not None:
            part = mask.expand(batch, heads, queries, capacity)[i, :, :, :length]
            if mask.dtype == torch.bool:
                seen = seen & part
            else:
                seen, logits = seen & ~part.isneginf(), logits + part.double()
        logits = logits.masked_fill(~seen, -math.inf)
        values = values.masked_fill(~seen.any(1)[..., None], 0)
        log_sum = torch.logaddexp(logits.logsumexp(-1), sink)
        weights = torch.cat([logits, sink[..., None].expand(heads, queries, 1)], -1).softmax(-1)[..., :-1]
        weights = weights.masked_fill(~seen, 0)

        # A logit is summed in fp32, so its error grows with the size of its terms.
        terms = abs(scale) * q[i].double().abs() @ keys.abs().mT
        logit_error = 2.0**-20 * (4 + (weights * terms.masked_fill(~seen, 0)).sum(-1))
        if factors is not None:
            weights = weights * factors[i, :, :, :length]
        # The weights are rounded to q's dtype for the second matmul. Those errors add up as a random walk (4 is
        # seven standard deviations), or scale the result where the weights are equal.
        spread = (weights.square() @ values.square()).sqrt()
        size = (weights @ values.abs()).mean(-1, keepdim=True)
        out.value[i] = weights @ values
        out.slack[i] = rounding * (4 * spread + out.value[i].abs()) + 2 * logit_error[..., None] * (spread + size)
        lse.value[i] = log_sum
        lse.slack[i] = 4 * logit_error + 2.0**-20 * log_sum.abs().nan_to_num(posinf=0)
    return out, lse


def _sequence(cache, index, length, page_table, scale):
    """One sequence's keys or values in float64, `[Hkv, length, D]`."""
    if page_table is None:
        rows = cache[index, :, :length].float().double()
    else:
        slot = torch.arange(length, device=cache.device)
        page = page_table[index].long()[slot // cache.shape[2]]
        exists = (page >= 0) & (page < len(cache))
        rows = torch.zeros(length, cache.shape[1], cache.shape[3], dtype=torch.float64, device=cache.device)
        rows[exists] = bits(cache)[page[exists], :, slot[exists] % cache.shape[2]].view(cache.dtype).float().double()
        rows = rows.transpose(0, 1)
    return rows if scale is None else rows * scale.double().reshape(-1, 1, 1)


def run_attention(inputs, run=attention_into, out_strides=None):
    """Runs the op into guarded outputs. The log-sum-exp is computed unless `return_lse` is False."""
    arguments = dict(inputs)
    q = arguments["q"]
    out = Guarded((*q.shape[:3], arguments["v"].shape[3]), q.dtype, q.device, out_strides)
    lse = Guarded(q.shape[:3], FP32, q.device)
    wanted_lse = lse.tensor if arguments.pop("return_lse", True) else None
    run(out.tensor, [] if wanted_lse is None else [wanted_lse], return_lse=wanted_lse is not None, **arguments)
    out.assert_intact()
    lse.assert_intact()
    return out.tensor, wanted_lse


def check_attention(inputs, oracle=attention_oracle, **how):
    out, lse = run_attention(inputs, **how)
    expected_out, expected_lse = oracle(**inputs)
    assert_matches(out, expected_out)
    if lse is not None:
        assert_matches(lse, expected_lse, "log-sum-exp")
    return out, lse


# On the GPU


def kernels_launched(function):
    """The names of the GPU kernels that a call launches, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def capture(function):
    """A CUDA graph of the call, made after one eager run, and the result that each replay overwrites."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def assert_replays_follow(function, make):
    """A graph of `function(**make(0))` gives the eager result for `make(1)`, once that is copied over its inputs."""
    inputs, new = make(0), make(1)
    graph, result = capture(lambda: function(**inputs))
    for old_value, new_value in zip(tree_leaves(inputs), tree_leaves(new), strict=True):
        if isinstance(old_value, torch.nn.Module):
            old_value.load_state_dict(new_value.state_dict())
        elif torch.is_tensor(old_value):
            old_value.copy_(new_value)
    graph.replay()
    assert same_bits(tuple(tree_leaves(result)), tuple(tree_leaves(function(**new))))
