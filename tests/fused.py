"""Inputs and float64 checks for the ops that the pass makes of a decode layer. The checks share no code with them."""

import torch
import torch.nn.functional as F

from cutlass_ops.ops import fused_decode_attention, fused_grouped_mm, fused_mm, plan_mask, route_tokens
from tests.helpers import BF16, FP32, INT8, Expected, assert_matches, poison, same_bits


def run(module, inputs, overlap=None):
    """The op's results. With an `overlap`, as a compiled graph calls it."""
    if overlap is None:
        return module.OP(**inputs)
    device = next(iter(inputs.values())).device
    outs = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in module.OPERATOR.call(**inputs).check()]
    module.OPERATOR.run_into(outs[0], outs[1:], overlap=overlap, **inputs)
    return outs[0] if len(outs) == 1 else outs


def _normal(device, dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(device, dtype)


def _norm(x, weight, eps, adds_one):
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.double() + adds_one)


def _near(actual, exact, terms, what, share=2**-18):
    assert_matches(actual, Expected(exact, share * terms), what)


def mm_inputs(device, m=1, k=1024, ns=(200,), dtype=BF16, quantized=None, norm=BF16, post=False, bias=False, **options):
    torch.manual_seed(0)
    inputs = {"x": _normal(device, dtype, m, k + 8)[:, :k] * torch.arange(1, m + 1, device=device)[:, None]}
    inputs["bs"] = [_normal(device, quantized or dtype, n, k, scale=20 if quantized else k**-0.5).T for n in ns]
    in_blocks = options.get("granularity") == "block"
    shapes = [(-(-k // 128), -(-n // 128)) if in_blocks else (1, n) for n in ns if quantized]
    inputs["scales_b"] = [(torch.rand(shape) + 0.5).to(device) * k**-0.5 / 20 for shape in shapes]
    inputs["biases"] = [_normal(device, dtype, n) if i != 1 else None for i, n in enumerate(ns) if bias]
    if norm:
        inputs |= {"norm_weight": _normal(device, norm, k), "eps": 1e-5}
    if post:
        inputs |= {"post_weight": _normal(device, dtype, k), "skip": _normal(device, dtype, m, k), "post_eps": 1e-3}
    if options.pop("residual", False):
        inputs["residual"] = _normal(device, dtype, m, ns[0])
    return inputs | {"zeros": [], "column_scales": [], "quantized": quantized} | options


def check_mm(inputs, overlap=None):
    """Each step is judged on what the step before really gave."""
    out, a, *others = run(fused_mm, inputs, overlap)
    x, k = inputs["x"].double(), inputs["x"].shape[1]
    if "skip" in inputs:
        normed = _norm(x, inputs["post_weight"], inputs["post_eps"], inputs.get("post_adds_one", False))
        _near(others[-1], normed + inputs["skip"], normed.abs() + inputs["skip"].abs(), "hidden")
        x = others[-1].double()
    if "norm_weight" in inputs:
        x = _norm(x, inputs["norm_weight"], inputs["eps"], inputs.get("adds_one", False))
    weights = [b.double() for b in inputs["bs"]]
    if dtype := inputs["quantized"]:
        span = 128 if inputs.get("granularity") == "block" else k
        amax = F.pad(x.abs(), (0, -k % span)).unflatten(1, (-1, span)).amax(2)
        _near(others[0], (scale := amax / (127 if dtype == INT8 else torch.finfo(dtype).max)), scale, "scale")
        scale = others[0].double().repeat_interleave(span, 1)[:, :k]
        if dtype == INT8:
            assert (a - x / scale).abs().max() <= 0.501
        else:
            _near(a, x / scale, (x / scale).abs(), "a")
        rows = a.double() * scale
        for i, each in enumerate(inputs["scales_b"]):
            each = each.repeat_interleave(128, 0).repeat_interleave(128, 1) if span == 128 else each
            weights[i] = weights[i] * each[:k, : weights[i].shape[1]]
    else:
        _near(a, x, x.abs(), "a")
        rows = a.double()
    biases = [0 if bias is None else bias.double() for bias in inputs["biases"] or [None] * len(weights)]
    products = [rows @ b + bias for b, bias in zip(weights, biases, strict=True)]
    terms = [(rows.square() @ b.square()).sqrt() for b in weights]
    if inputs.get("gated"):
        exact, size = F.silu(products[0]) * products[1], terms[0] * products[1].abs() + terms[1] * products[0].abs()
    else:
        exact, size = torch.cat(products, 1) + inputs.get("residual", 0), torch.cat(terms, 1)
    _near(out, exact, size, "product", 2**-6 if inputs.get("fast_accum") else 2**-9 if dtype else 2**-14)


def attention_inputs(
    device, lengths=(200,), heads=(8, 2), size=128, slots=256, dtype=BF16, norm=None, tables=BF16, by_pair=False,
    masked=False, tokens_first=False, cached=None, **options,
):  # fmt: skip
    """The slots that hold no token, the new one's included, are NaN."""
    torch.manual_seed(0)
    batch, (many, few), lengths = len(lengths), heads, torch.tensor(lengths, dtype=torch.int32, device=device)
    projected = _normal(device, dtype, batch, many + 2 * few, 1, size)
    inputs = dict(zip("qkv", projected.split([many, few, few], 1), strict=True))
    slot = torch.arange(slots, device=device)
    is_free = (slot >= lengths[:, None]) | (slot == (lengths[:, None] - 1) % slots)
    for name in ("k_cache", "v_cache"):
        cache = poison(_normal(device, cached or dtype, batch, few, slots, size), is_free[:, None, :, None])
        inputs[name] = cache.transpose(1, 2).contiguous().transpose(1, 2) if tokens_first else cache
    inputs |= {"positions": lengths, "position_offset": -1}
    if norm:
        inputs |= {"q_weight": _normal(device, norm, size), "k_weight": _normal(device, norm, size), "eps": 1e-3}
    if rotary := options.pop("rotary", size):
        angles = torch.rand(batch, rotary // (1 + by_pair), device=device) * 6
        both = torch.stack([angles.cos(), angles.sin()], 2).to(tables)
        inputs |= {"cos": both[..., 0], "sin": both[..., 1], "rotary": rotary}
    if options.pop("sinks", False):
        inputs["sinks"] = _normal(device, dtype, many)
    if not masked:
        return inputs | {"seqlens": lengths} | options
    inputs["mask"] = ((slot < lengths[:, None]) & (slot >= lengths[:, None] // 3))[:, None, None]
    if masked == "planned":
        inputs["mask_plan"] = plan_mask.OP(inputs["mask"], False)
    return inputs | options


def _prepared(inputs, name):
    x, end = inputs[name].double(), inputs.get("rotary", 0)
    if "q_weight" in inputs:
        x = _norm(x, inputs[f"{name}_weight"], inputs["eps"], inputs.get("adds_one", False))
    if not end:
        return x
    cos, sin, part = inputs["cos"].double(), inputs["sin"].double(), x[..., :end]
    if inputs.get("interleaved"):
        cos, sin = (t if t.shape[1] == end else t.repeat_interleave(2, 1) for t in (cos, sin))
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        cos, sin = (t if t.shape[1] == end else t.repeat(1, 2) for t in (cos, sin))
        turned = torch.cat([-part[..., end // 2 :], part[..., : end // 2]], -1)
    return torch.cat([part * cos[:, None, None] + turned * sin[:, None, None], x[..., end:]], -1)


def check_attention(inputs):
    before = inputs["k_cache"].clone(), inputs["v_cache"].clone()
    out = run(fused_decode_attention, inputs)
    keys, values, device = inputs["k_cache"], inputs["v_cache"], out.device
    (batch, few, slots, size), ratio = keys.shape, out.shape[1] // keys.shape[1]
    new = torch.arange(batch, device=device), slice(None), (inputs["positions"] + inputs["position_offset"]) % slots
    key = _prepared(inputs, "k")[:, :, 0]
    _near(keys[new], key, key.abs().amax(-1, keepdim=True), "key", 2**-18 if keys.itemsize == 2 else 2**-8)
    before[0][new], before[1][new] = keys[new], inputs["v"][:, :, 0].to(values.dtype)
    assert same_bits((keys, values), before)

    live = inputs.get("mask")
    if live is None:
        slot, lengths = torch.arange(slots, device=device), inputs["seqlens"][:, None].clamp(max=slots)
        live = ((slot < lengths) & (slot >= lengths - inputs.get("window", slots)))[:, None, None]
    keys, values = (x.double().where(live.mT, 0) for x in (keys, values))
    logits = _prepared(inputs, "q").view(batch, few, ratio, size) @ keys.mT * size**-0.5
    sinks = inputs.get("sinks", torch.full([few * ratio], -torch.inf, device=device)).view(few, ratio, 1)
    weights = torch.cat([logits.where(live, -torch.inf), sinks.expand(batch, -1, -1, 1)], -1).softmax(-1)[..., :-1]
    # The rounding of q moves each logit, and that of the weights each term.
    spread = (weights.square() @ values.square()).sqrt().view(out.shape)
    _near(out, (weights @ values).view(out.shape), spread, "output", 16 * torch.finfo(out.dtype).eps)
    return out


_RULE = dict(
    choices=8, scoring="softmax", scores_dtype=FP32, groups=1, kept_groups=1, group_terms=1, dropped_score=0.0,
    normalization="none", eps=0.0, factor=1.0,
)  # fmt: skip


def route_inputs(device, tokens=1, experts=128, dtype=BF16, bias=False, **rule):
    """The logits are coarse, so that scores are either equal or far apart."""
    torch.manual_seed(0)
    logits = (torch.randn(tokens, experts) * 8).round().div(8).to(device, dtype)
    bias = torch.rand(experts).to(device) / 4 if bias else None
    return {"logits": logits, "bias": bias, "weights_dtype": dtype} | _RULE | rule


def check_route(inputs):
    weights, ids, offsets, sorted_ids, order, tokens, places = (x.cpu() for x in run(route_tokens, inputs))
    logits, k = inputs["logits"].cpu().double(), inputs["choices"]
    scores = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "none": logits}[inputs["scoring"]]
    ranked = scores if inputs["bias"] is None else scores + inputs["bias"].cpu()
    for row, chosen in zip(ranked, ids.tolist(), strict=True):
        groups = row.view(inputs["groups"], -1).clone()
        totals = groups.topk(inputs["group_terms"]).values.sum(1).tolist()
        groups[sorted(range(len(totals)), key=lambda g: -totals[g])[inputs["kept_groups"] :]] = inputs["dropped_score"]
        left = groups.flatten().tolist()
        assert chosen == sorted(range(len(left)), key=lambda expert: -left[expert])[:k]
    exact = scores.gather(1, ids)
    forms = {"none": exact, "sum": exact / (exact.sum(1, keepdim=True) + inputs["eps"]), "softmax": exact.softmax(1)}
    _near(weights, (exact := forms[inputs["normalization"]] * inputs["factor"]), exact.abs(), "weights")
    pairs = ids.flatten().tolist()
    assert order.tolist() == sorted(range(len(pairs)), key=pairs.__getitem__)
    assert sorted_ids.tolist() == sorted(pairs) and torch.equal(tokens, order // k)
    assert torch.equal(offsets.long(), ids.flatten().bincount(minlength=logits.shape[1]).cumsum(0))
    assert places[order].tolist() == list(range(len(pairs)))


def experts_inputs(device, tokens=1, choices=4, experts=16, k=256, n=200, fp8=None, bias=False, residual=BF16, lost=0):
    """The last `lost` rows are in no group."""
    torch.manual_seed(0)
    pairs, ids = tokens * choices, torch.rand(tokens, experts).topk(choices).indices.flatten()
    offs = ids.bincount(minlength=experts).cumsum(0).clamp(max=pairs - lost).to(device, torch.int32)
    inputs = {"a": _normal(device, fp8 or BF16, pairs, k), "b": _normal(device, fp8 or BF16, experts, n, k).mT}
    inputs |= {"offs": offs, "places": ids.argsort(stable=True).argsort().view(tokens, choices).to(device)}
    inputs["weights"] = torch.rand(tokens, choices).to(device, FP32 if fp8 else BF16)
    if fp8:
        inputs |= {"scale_a": torch.rand(pairs).to(device), "scale_b": torch.rand(experts, n).to(device)}
    inputs |= {"bias": _normal(device, BF16, experts, n)} if bias else {}
    return inputs | ({"residual": _normal(device, residual, tokens, n)} if residual else {})


def check_experts(inputs, overlap=None):
    out = run(fused_grouped_mm, inputs, overlap)
    a, b, places = inputs["a"].double(), inputs["b"].double(), inputs["places"]
    if "scale_a" in inputs:
        a, b = a * inputs["scale_a"][:, None], b * inputs["scale_b"][:, None]
    rows, ends = a.new_zeros(len(a), b.shape[2]), inputs["offs"].tolist()
    for group, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
        rows[begin:end] = a[begin:end] @ b[group] + (inputs["bias"][group] if "bias" in inputs else 0)
    terms = F.pad(rows, (0, 0, 0, 1))[places.where((places >= 0) & (places < len(a)), len(a))]
    terms = terms * inputs["weights"][..., None]
    size = terms.abs().sum(1) + terms.abs().mean() / 4
    _near(out, terms.sum(1) + inputs.get("residual", 0), size, "sum", 2**-8)
    return out
