"""What the property tests draw for each op, in two levels.

A *variant* fixes what is compiled into a kernel: dtypes, options, layouts, and the bands of sizes that choose one
config. Its *cases* differ in all that is known only at run time, so many of them share one compile.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests.grouped import FORMS
from tests.helpers import ACTIVATIONS, BF16, E4M3, E5M2, FP16, FP32, INT8, INT32
from tests.layer import BATCHES
from tests.mixed import INT16
from tests.property.draws import anyhow, anyhow_transposed, odd, rarely_zero, size, tidy, transposed, width

FLOATS, HALF, FP8, INDICES = (BF16, FP16, FP32), (BF16, FP16), (E4M3, E5M2), (INT32, torch.int64)


@dataclass
class Variant:
    options: dict  # for the op's maker of inputs
    draw: Callable  # from a Random to the rest of the maker's arguments
    layouts: dict = field(default_factory=dict)  # by argument, where `anyhow` will not do
    share: float = 1  # of the usual number of cases


def _dense(pick, itemsize, may_be_large=False):
    """Draws M, N and K. Also returns whether N is aligned, and the variant's share of cases."""
    bands = [(1, 8), (9, 16), (17, 32), (33, 64), (97, 128), (129, 256), (257, 384)]
    rows = pick("rows", *bands, *[(1153, 1280)] * may_be_large)
    aligned, step = pick("aligned", True, True, False), 128 // itemsize
    few, many = pick("steps", (0, 5), (0, 5), (5, 11), (11, 16)) if rows[1] <= 64 else (0, 3)
    columns = (3137, 3260) if rows[0] > 1024 else (1, 300)

    def draw(rng):
        m, n = size(rng, *rows), width(rng, *columns, aligned)
        k = size(rng, few * step + 1, many * step, rng.choice((1, 16)))
        return dict(m=rarely_zero(rng, m), n=rarely_zero(rng, n), k=k if few else rarely_zero(rng, k))

    return draw, aligned, 0.07 if rows[0] > 1024 else 1


def _majors(pick, dtype, **operands):
    """For each operand, by whether K is its last dimension: "row" or "column", and how it is laid out."""
    majors, layouts = [], {}
    for name, ends_in_k in operands.items():
        is_fast = dtype.itemsize == 1 or pick(f"{name} is K-major", True, True, False)
        majors.append("row" if is_fast == ends_in_k else "column")
        layouts[name] = (anyhow_transposed, anyhow)[ends_in_k] if is_fast else (tidy, transposed)[ends_in_k]
    return "-".join(majors), layouts


def _operands(pick, may_be_blockwise=True):
    """The options that the ops for both FP8 and 16 bits share, and whether the scales are blockwise."""
    a = pick("a", BF16, FP16, E4M3, E4M3, E5M2)
    options = dict(a=a, out_dtype=pick("out", None, *FLOATS))
    blockwise = a in FP8 and may_be_blockwise and pick("blockwise", True, False, False)
    if a in FP8:
        options |= dict(b=pick("b", *FP8), fast_accum=not blockwise and pick("fast", True, False))
    return options, blockwise


def _values(rng, dtype):
    """Small integers lose nothing in the tensor cores, so the check on them is as tight as fp32."""
    return dict(integers=dtype in FP8 and rng.random() < 0.5)


def scaled_mm(pick):
    kind = pick("kind", "exact", "fast", "blockwise", "int8", "zero point")
    a, b = (pick("a", *FP8), pick("b", *FP8)) if kind in ("exact", "fast", "blockwise") else (INT8, INT8)
    out = pick("out", BF16, *FLOATS, *FP8)
    options = dict(
        a=a, b=b, out_dtype=out, fast_accum=kind == "fast", bias=pick("bias", None, *FLOATS),
        activation=pick("activation", None, *ACTIVATIONS),
        residual=pick("residual", None, None, out if out in FLOATS else BF16, *FLOATS),
    )  # fmt: skip
    sizes, aligned, share = _dense(pick, 1, may_be_large=True)
    has_out_scale = pick("out_scale", True, False, False)

    def draw(rng):
        scales = ("block", "block")
        if kind != "blockwise":
            scales = rng.choice(("row", "tensor")), rng.choice(("column", "tensor"))
        case = sizes(rng) | _values(rng, a) | dict(zip(("scale_a", "scale_b"), scales, strict=True))
        if kind == "blockwise":  # With less, the scales are also rowwise ones.
            case["k"] += 128 * (case["k"] <= 128)
        case["azp"] = rng.choice(("row", "tensor")) if kind == "zero point" else None
        return case | dict(out_scale=rng.choice((0.004, 0.37, -3.0)) if has_out_scale else None)

    residual = tidy if aligned and pick("residual is aligned", True, True, False) else odd
    return Variant(options, draw, dict(b=anyhow_transposed, residual=residual), share)


def mm(pick):
    a = pick("a", *HALF)
    layout, layouts = _majors(pick, a, a=True, b=False)
    options = dict(
        a=a, layout=layout, bias=pick("bias", None, *FLOATS), activation=pick("activation", None, *ACTIVATIONS),
        residual=pick("residual", None, a, *FLOATS),
    )  # fmt: skip
    sizes, _, share = _dense(pick, 2, may_be_large=True)
    return Variant(options, sizes, layouts | dict(residual=pick("residual's layout", tidy, odd)), share)


def dual_mm(pick):
    options, blockwise = _operands(pick)
    a, bias, batches = options["a"], pick("bias", None, *FLOATS), pick("batches", [((), (), ())], BATCHES[2:])
    layout, layouts = _majors(pick, a, a=True, b0=False, b1=False)
    options |= dict(layout=layout, activation=pick("activation", None, *ACTIVATIONS))
    sizes, _, _ = _dense(pick, a.itemsize)

    def draw(rng):
        case = sizes(rng) | _values(rng, a) | dict(batches=rng.choice(batches))
        if any(case["batches"]):
            case["n"] = case["n"] % 64 or 64
        if blockwise:
            case["k"] += 128 * (case["k"] <= 128)
        elif layout.endswith("column-column") and case["n"] and rng.random() < 0.1:
            case["widths"] = rng.choice(((1, case["n"]), (case["n"], 1)))
        case["scales"] = "block" if blockwise else tuple(rng.choices(("tensor", "matrix", "row"), k=3))
        return case | dict(biases=rng.choice(((bias, bias), (bias, None), (None, bias))))

    return Variant(options, draw, layouts)


def merged_mm(pick):
    options, _ = _operands(pick, may_be_blockwise=False)
    a, members, bias = options["a"], pick("members", 1, 2, 3, 4, 8), pick("bias", None, *FLOATS)
    layout, layouts = _majors(pick, a, bs=False)
    sizes, aligned, _ = _dense(pick, a.itemsize)

    def draw(rng):
        case = sizes(rng) | _values(rng, a)
        del case["n"]
        return case | dict(
            ns=[width(rng, 2, 60 if members > 4 else 130, aligned) for _ in range(members)],
            scale_a=rng.choice(("row", "tensor")),
            scales_b=rng.choices(("row", "tensor"), k=members),
            biases=bias and (bias, *rng.choices((bias, None), k=members - 1)),
        )

    return Variant(options | dict(majors=(layout,)), draw, layouts)


def mixed_mm(pick):
    group = pick("group", None, 32, 64, 128)
    options = dict(
        a=pick("a", *HALF), bits=pick("bits", 4, 8), group=group, signed=pick("signed", True, False),
        scales=pick("scales", *FLOATS), zeros=pick("zeros", None, INT16, FP32), bias=pick("bias", None, *FLOATS),
        activation=pick("activation", None, *ACTIVATIONS),
    )  # fmt: skip
    rows = pick("rows", (1, 8), (9, 16), (17, 32), (33, 64), (65, 128), (129, 300))
    depths, aligned = pick("depths", (1, 640), (1, 640), (641, 1024)), pick("aligned", True, False)

    def draw(rng):
        k = size(rng, max(depths[0], 2 * (group or 0)), depths[1], group or 1)
        return dict(m=size(rng, *rows), n=width(rng, 1, 300, aligned), k=k, integers=rng.random() < 0.3)

    return Variant(options, draw)


def _gate(pick, blockwise):
    activation = pick("activation", None, "silu", *ACTIVATIONS)
    if not pick("gated", True, True, False):
        return dict(activation=activation)
    return dict(
        activation=activation, gated=True, interleaved=not blockwise and pick("interleaved", True, False),
        gate_limit=pick("limit", None, 1.25), gate_alpha=1.702 if activation == "silu" else None,
        up_offset=pick("offset", None, 1.0),
    )  # fmt: skip


def _group_sizes(rng, groups, mean):
    """Uneven, with empty ones, and of about this mean."""
    total = groups * size(rng, *mean)
    cuts = sorted(rng.choice((0, total, *(rng.randint(0, total) for _ in range(8)))) for _ in range(groups - 1))
    return [end - start for start, end in zip((0, *cuts), (*cuts, total), strict=True)]


def grouped_mm(pick):
    form = pick("form", "2Dx3D", "2Dx3D", *FORMS)
    options, blockwise = _operands(pick, may_be_blockwise=form.endswith("3D"))
    a = options["a"]
    layout, layouts = _majors(pick, a, a=True, b=False)
    options |= dict(form=form, layout=layout, blockwise=blockwise, activation=pick("activation", None, *ACTIVATIONS))
    if form.endswith("3D"):
        options |= _gate(pick, blockwise) | dict(bias=pick("bias", None, *FLOATS))
    if form == "2Dx3D":
        options |= dict(gather=pick("gather", None, *INDICES), row_weight=pick("row_weight", None, *FLOATS))
    mean, aligned = pick("mean", (1, 3), (17, 32), (97, 120)), pick("aligned", True, True, False)
    # The second half of a gate starts on a run only if N is aligned, and a blockwise one on a block only by chance.
    aligned |= bool(options.get("gated")) and layout.endswith("row")

    def draw(rng):
        groups = size(rng, 1, 70 if mean[1] < 4 else 9 if mean[1] < 50 else 4)
        n = width(rng, 2, 110, aligned) * 2 if options.get("gated") else width(rng, 2, 200, aligned)
        case = dict(sizes=_group_sizes(rng, groups, mean), tail=rng.randint(0, groups), m=size(rng, *mean), n=n)
        if form == "3Dx3D":
            case["sizes"] = [case["m"]] * groups
        return case | _values(rng, a) | dict(k=size(rng, 129 if blockwise else 2, 320 if groups < 10 else 160))

    return Variant(options, draw, layouts)


def grouped_mm_list(pick):
    options, blockwise = _operands(pick)
    a, gated = options["a"], pick("gated", True, False)
    layout, layouts = _majors(pick, a, a=True, b=False)
    options |= dict(
        layout=layout, blockwise=blockwise, gated=gated, activation=pick("activation", None, *ACTIVATIONS),
        bias=pick("bias", None, *FLOATS),
    )  # fmt: skip
    counts, rows = pick("counts", (1, 8), (1, 8), (9, 14)), pick("rows", (1, 4), (5, 48), (49, 200))
    aligned = pick("aligned", True, False)

    def draw(rng):
        def shape(may_be_empty):
            m, n = size(rng, *rows), width(rng, 2, 110, aligned) * (1 + gated)
            return rarely_zero(rng, m) if may_be_empty else m, n, size(rng, 129 if blockwise else 2, 300)

        return dict(shapes=[shape(i >= counts[0]) for i in range(size(rng, *counts))]) | _values(rng, a)

    return Variant(options, draw, layouts)


def _rows(pick):
    """Draws a shape. Also returns the layout of all that is read."""
    rows, columns = pick(
        "bands", ((2, 40), (1, 4088)), ((2, 40), (1, 600)), ((2, 6), (4097, 8184)), ((2, 4), (8193, 16376)),
        ((2, 3), (32769, 40000)), ((513, 1300), (1, 140)),
    )  # fmt: skip
    aligned = pick("aligned", True, False)

    def draw(rng):
        m, k = size(rng, *rows), width(rng, *columns, aligned)
        return dict(shape=(1 + m // 3, 3, k) if rng.random() < 0.3 else (rarely_zero(rng, m), k))

    return draw, tidy if aligned else anyhow


def quantize(pick):
    granularity = pick("granularity", "row", "block", "tensor")
    norm = None if granularity == "tensor" else pick("norm", None, *FLOATS)
    options = dict(x=pick("x", *FLOATS), dtype=pick("dtype", *FP8, INT8), granularity=granularity, norm_weight=norm)
    shape, layout = _rows(pick)

    def draw(rng):
        return shape(rng) | (dict(eps=rng.choice((1e-6, 1e-5, 0.5))) if norm else {})

    return Variant(options, draw, dict(x=layout, norm_weight=layout))


def rms_norm(pick):
    shape, layout = _rows(pick)

    def draw(rng):
        return shape(rng) | dict(eps=rng.choice((0, 1e-6, 1e-5, 0.5)))

    return Variant(dict(x=pick("x", *FLOATS), weight=pick("weight", *FLOATS)), draw, dict(x=layout, weight=layout))


def _keys(rng, storage, batch, most):
    """What the two attention ops share."""
    capacity = size(rng, 1, most)
    case = dict(batch=batch, window=rng.choice((None, None, size(rng, 1, most))), return_lse=rng.random() < 0.7)
    if storage == "paged":
        case["page_size"] = page = 2 ** rng.randint(0, 7)
        capacity = -(-capacity // page) * page
    if storage != "whole":
        case["lengths"] = [rng.choice((capacity, *(size(rng, 0, capacity) for _ in range(4)))) for _ in range(batch)]
    return case | dict(capacity=capacity)


def decode_attention(pick):
    storage, cache = pick("storage", "whole", "lengths", "paged"), pick("cache", None, None, *FP8)
    mask, by_key = pick("mask", None, None, torch.bool, torch.bool, *FLOATS), pick("by key", True, False)
    head_size = pick("head_size", 8, 40, 64, 72, 96, 128, 128, 192, 256)
    options = dict(
        dtype=pick("dtype", *HALF), cache=cache, head_size=head_size, mask=mask, index_dtype=pick("indices", *INDICES),
        sinks=pick("sinks", None, None, *FLOATS),
    )  # fmt: skip
    low, high = pick("rows", (1, 8), (1, 8), (9, 16), (17, 32), (33, 64), (65, 160))
    low = max(low, 2) if mask == torch.bool and not by_key else low
    rows = [(ratio, queries) for ratio in range(1, 17) for queries in range(1, 17) if low <= ratio * queries <= high]
    is_capped = pick("softcap", True, False, False)

    def draw(rng):
        (ratio, queries), kv_heads = rng.choice(rows), rng.randint(1, 3 if high <= 32 else 2)
        batch = rng.choice((33, 37)) if high <= 8 and rng.random() < 0.05 else rng.randint(1, 3)
        case = _keys(rng, storage, batch, 70 if batch > 3 else 1500 if rng.random() < 0.1 else 400)
        heads = ratio * kv_heads
        by_row = [shape for shape in ((heads, queries), (heads, 1), (1, queries)) if shape != (1, 1)] or [(1, 1)]
        return case | dict(
            heads=heads, kv_heads=kv_heads, queries=queries, causal=rng.choice((None, True, False)),
            mask_shape=(rng.choice((1, batch)), *((1, 1) if by_key else rng.choice(by_row)), case["capacity"]),
            scale=rng.choice((None, None, 0.03, -0.1, 0.0)), softcap=rng.choice((1.5, 30.0)) if is_capped else None,
            k_scale=rng.choice((None, "tensor", "head")), v_scale=rng.choice((None, "tensor", "head")),
            num_splits=rng.choice((None, None, None, 1, size(rng, 2, 256))),
        )  # fmt: skip

    return Variant(options, draw, dict(k=tidy, v=tidy) if cache else {})


def attention(pick):
    storage, dtype = pick("storage", "whole", "lengths", "paged"), pick("dtype", *HALF)
    bias, is_shared = pick("bias", None, torch.bool, dtype, FP32), pick("shared", True, False)
    options = dict(
        dtype=dtype, head_size=pick("head_size", 8, 40, 64, 72, 128, 192, 256), bias=bias,
        index_dtype=pick("indices", *INDICES),
    )  # fmt: skip
    drops, scales = pick("dropout", True, False, False), pick("scales", (None, 0.03), (None, 0.07), (0.0, -0.05))

    def draw(rng):
        kv_heads, ratio, queries = rng.randint(1, 2), rng.randint(2, 3), size(rng, 2, 270)
        batch, most = rng.randint(1, 2), 330
        if rng.random() < 0.05:  # More blocks of queries than the card has SMs.
            batch, kv_heads, ratio, queries, most = 5, 4, 7, size(rng, 2, 9), 40
        case, heads = _keys(rng, storage, batch, most), kv_heads * ratio
        case["capacity"] = max(case["capacity"], 2)
        by_row = rng.choice(((1, 1), (heads, 1), (1, queries))) if is_shared else (heads, queries)
        return case | dict(
            heads=heads, kv_heads=kv_heads, queries=queries, causal=rng.random() < 0.5, scale=rng.choice(scales),
            bias_shape=(rng.choice((1, batch)), *by_row, case["capacity"]),
            dropout_p=rng.choice((0.1, 0.1, 0.5, 1.0)) if drops else 0.0,
        )  # fmt: skip

    return Variant(options, draw, dict(bias=pick("bias's layout", tidy, odd)))


# How many variants each has. Together they compile about 200 kernels on Hopper: `python -m tests.property.dry_run`.
COUNTS = {
    scaled_mm: 32, mm: 12, dual_mm: 12, merged_mm: 8, mixed_mm: 12, grouped_mm: 30, grouped_mm_list: 5, quantize: 18,
    rms_norm: 6, decode_attention: 14, attention: 12,
}  # fmt: skip
