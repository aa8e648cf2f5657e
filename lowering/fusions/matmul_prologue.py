"""The norm and the quantization of a few rows go into the first matmul that reads them, as does a norm before those."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    FOLDED,
    REPLACES,
    arguments,
    aten,
    before_reshapes,
    can_run_as_one,
    first_input,
    is_call,
    is_contiguous,
    is_output,
    is_tensor,
    known,
    readers_of,
    same_shape,
    value,
    views_of,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.memory import is_in_memory
from cutlass_ops.lowering.patterns.norm import Norm, match_norm
from cutlass_ops.ops import dual_mm, fused_mixed_mm, fused_mm, merged_mm, mixed_mm, mm, quantize, rms_norm, scaled_mm
from cutlass_ops.ops.checks import HALF

_MATMULS = mm.OP, scaled_mm.OP, dual_mm.OP, merged_mm.OP, mixed_mm.OP, fused_mixed_mm.OP
_LISTS = "bs", "scales_b", "biases", "zeros", "column_scales"


@dataclass(frozen=True)
class _PostNorm:
    """`total` is `norm + skip`."""

    total: Node
    norm: Norm
    skip: Node


def fuse(node: Node) -> Fusion | Skip | None:
    if not is_call(node, *_MATMULS) or REPLACES not in node.meta:
        return None
    given = arguments(node)
    a = before_reshapes(given["a"])
    rows = first_input(a) if is_output(a, 0, quantize.OP) else a
    if not is_call(rows, rms_norm.OP, quantize.OP) or REPLACES not in rows.meta:
        return None
    x = first_input(rows)
    if not routing.takes_prologue(value(x), even_if_disabled=True):
        return None
    if reason := routing.why_disabled("matmul_prologue"):
        return Skip(reason)
    if (product := _product(node)) is None or value(given["a"]).ndim != 2:
        return Skip("the matmul has a zero point, a scale for its output or a batch")
    if not same_shape(value(given["a"]).shape[1:], value(x).shape[-1:]) or not _has_own_scale(given, rows):
        return Skip("the matmul's rows or their scales are not those of the norm or the quantization")
    results = [rows] if a is rows else list(rows.users)
    if not all(_is_first_reader(node, result, x) for result in results) or not can_run_as_one([rows, node]):
        return Skip("something else reads the rows first, or a tensor is written in between")
    post = _match_post_norm(rows, node)
    has_norm = a is rows or arguments(rows)["norm_weight"] is not None
    own = *["post-norm"] * bool(post), *["norm"] * has_norm, *["quantize"] * (a is not rows)
    replaced = [node, *results, *([post.total] if post else [])]
    return Fusion(replaced, partial(_build, node, product, rows, results, post), (*own, *node.meta.get(FOLDED, ())))


def _product(node: Node) -> dict[str, Any] | None:
    """Returns the matmul's own arguments as `fused_mm` takes them, if it does."""
    given = arguments(node)
    if "bits" in given:
        return _packed_product(given) if known(value(node).shape[1] > 0) else None
    if node.target is merged_mm.OP:
        weights = {name: list(given[name]) for name in ("bs", "scales_b", "biases")}
    else:
        sides = ("0", "1") if node.target is dual_mm.OP else ("",)
        bs, scales, biases = ([given.get(name + side) for side in sides] for name in ("b", "scale_b", "bias"))
        weights = {"bs": bs, "scales_b": scales if all(scales) else [], "biases": biases if any(biases) else []}
    if any(given.get(name) for name in ("out_scale", "azp", "azp_adj")) or value(node).itemsize == 1:
        return None
    if any(value(b).ndim != 2 or not known(value(b).numel() > 0) for b in weights["bs"]):
        return None
    options = {name: given[name] for name in ("activation", "residual", "fast_accum") if name in given}
    return weights | options | {"gated": node.target is dual_mm.OP, "out_dtype": value(node).dtype}


def _packed_product(given: dict[str, Any]) -> dict[str, Any]:
    names = "data", "scales", "bias" if "bias" in given else "biases", "zeros", "column_scales"
    lists = ([given[name]] if isinstance(given[name], Node) else list(given[name] or ()) for name in names)
    options = "bits", "signed", "encoding", "activation", "gated", "residual"
    return dict(zip(_LISTS, lists, strict=True)) | {name: given[name] for name in options if name in given}


def _has_own_scale(matmul: dict[str, Any], rows: Node) -> bool:
    if rows.target is rms_norm.OP or matmul.get("scale_a") is None:
        return rows.target is rms_norm.OP and matmul.get("scale_a") is None
    scale, (m, k) = before_reshapes(matmul["scale_a"]), value(matmul["a"]).shape
    shape = {"row": (m, 1), "block": (m, (k + BLOCK - 1) // BLOCK)}.get(arguments(rows)["granularity"])
    is_its = is_output(scale, 1, quantize.OP) and first_input(scale) is rows
    return is_its and shape is not None and same_shape(value(matmul["scale_a"]).shape, shape)


def _is_first_reader(matmul: Node, result: Node, x: Node, apart_from: Sequence[Node] = ()) -> bool:
    """Returns whether the result can wait for the matmul. Its sizes can be had from `x`."""
    if any(reader < matmul and reader not in apart_from for reader in readers_of(result)):
        return False
    sizes = (*value(x).shape, value(x).numel() // value(x).shape[-1])
    return all(any(known(node.meta["val"] == size) for size in sizes) for node in _early_sizes(result, matmul))


def _early_sizes(result: Node, matmul: Node) -> list[Node]:
    users = (user for view in views_of(result) for user in view.users)
    return [user for user in users if is_call(user, aten.sym_size.int) and user < matmul]


def _match_post_norm(rows: Node, matmul: Node) -> _PostNorm | None:
    x = first_input(rows)
    total = before_reshapes(x)
    if not is_call(total, aten.add.Tensor) or arguments(total)["alpha"] != 1 or not all(map(is_tensor, total.args)):
        return None
    for normed, skip in (total.args, total.args[::-1]):
        assert isinstance(normed, Node) and isinstance(skip, Node)
        if len(normed.users) > 1 or normed is skip or not (norm := match_norm(normed)) or norm.why_left_to_inductor():
            continue
        tensors = [value(each) for each in (norm.x, skip, total)]
        are_alike = all(same_shape(t.shape, tensors[0].shape) and t.dtype == tensors[0].dtype for t in tensors)
        fits = (
            tensors[0].dtype in HALF
            and is_contiguous(value(total))
            and known(tensors[0].shape[-1] == value(x).shape[-1])
        )
        residual = arguments(matmul).get("residual")
        is_free = _is_first_reader(matmul, total, norm.x, [rows]) and residual not in [*views_of(total)]
        if are_alike and fits and is_free and is_in_memory(skip, [total]) and can_run_as_one([*norm.nodes, matmul]):
            return _PostNorm(total, norm, skip)
    return None


def _build(
    matmul: Node, product: dict[str, Any], rows: Node, results: list[Node], post: _PostNorm | None, graph: Builder
) -> list[Node]:
    given, here = arguments(rows), graph.at(matmul)
    source, waiting = (post.norm.x, [*results, post.total]) if post else (given["x"], results)
    x = _as_matrix(graph, source)
    sizes = [*graph.sizes(source), graph.size(x, 0)]

    def size_from_x(size: Any) -> Any:
        return (
            size if isinstance(size, int) else next(s for s in sizes if isinstance(s, Node) and known(value(s) == size))
        )

    for early in [node for result in waiting for node in _early_sizes(result, matmul)]:
        early.replace_all_uses_with(size_from_x(value(early)))
        matmul.graph.erase_node(early)

    options = {"eps": given["eps"], "adds_one": given["adds_one"]}
    if rows.target is rms_norm.OP:
        options |= {"norm_weight": given["weight"]}
    else:
        options |= {name: given[name] for name in ("norm_weight", "granularity", "zero_scale")}
        options |= {"quantized": given["dtype"]}
    if post:
        options |= {"post_weight": post.norm.weight, "post_eps": post.norm.eps, "post_adds_one": post.norm.adds_one}
        options |= {"skip": _as_matrix(here, post.skip)}
    lists = [product.get(name, []) for name in _LISTS]
    call = here.call(fused_mm.OP, x, *lists, **options, **{k: v for k, v in product.items() if not isinstance(v, list)})

    numbers = [1 if result is rows else 1 + result.args[1] for result in results]  # type: ignore[operator]
    outputs = [here.call(operator.getitem, call, 0)]
    for number, result in zip([*numbers, len(value(call)) - 1], waiting, strict=False):
        shape = [size_from_x(size) for size in value(result).shape]
        outputs.append(here.reshape(here.call(operator.getitem, call, number), shape))
    for view in sorted(view for result in waiting for view in views_of(result) if view is not result and view < matmul):
        matmul.prepend(view)
    return outputs


def _as_matrix(graph: Builder, tensor: Node) -> Node:
    rank = value(tensor).ndim
    return tensor if rank == 2 else graph.call(aten.reshape.default, tensor, [-1, graph.size(tensor, rank - 1)])
