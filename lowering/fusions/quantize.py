"""Dynamic quantization of a tensor that is in memory, with an RMS norm before it, becomes `quantize`.

Inductor's kernel for it is as good, but it cannot overlap with ours on either side.
"""

import operator
from functools import partial

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    as_matrix,
    aten,
    can_run_as_one,
    first_input,
    is_call,
    is_contiguous,
    readers_of,
    value,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.memory import has_plain_rows, is_extern, is_in_memory
from cutlass_ops.lowering.patterns.norm import Norm, match_norm
from cutlass_ops.lowering.patterns.quantization import Quantization, forms_of, match_quantization
from cutlass_ops.ops import quantize


def fuse(node: Node) -> Fusion | Skip | None:
    chain = match_quantization(node)
    if chain is None:
        return None
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    if not all(is_extern(reader) or reader.op == "output" for reader in readers_of(node)):
        return Skip("Inductor fuses the quantization with the kernel that reads its result")
    norm = None
    if not is_in_memory(chain.x, chain.nodes):
        norm = None if chain.granularity == "tensor" else match_norm(chain.x)
        if norm is None:
            return Skip("Inductor fuses the quantization with the kernel that computes its input")
        if reason := routing.why_disabled("norm") or norm.why_left_to_inductor():
            return Skip(reason)
    if not has_plain_rows(chain.x) or not is_contiguous(value(node)):
        return Skip("the rows are not contiguous")
    if not can_run_as_one([*chain.nodes, *(norm.nodes if norm else ())]):
        return Skip("a tensor is written, or the stream changes, between its steps")
    x = value(chain.x)
    m, k = as_matrix(x)
    if reason := routing.why_stock_is_better(
        "quantize", x.device, m=m, k=k, granularity=chain.granularity, norm=norm is not None
    ):
        return Skip(reason)
    scales = [form for form in forms_of(chain.scale) if any(user not in chain.nodes for user in form.users)]
    if sum(any(user.op == "output" for user in form.users) for form in scales) > 1:
        return Skip("the graph returns the scale twice, and the two must not share memory")
    return Fusion([node, *scales], partial(_build, chain, norm, node, scales), ("norm",) if norm else ())


def _build(chain: Quantization, norm: Norm | None, old: Node, scales: list[Node], graph: Builder) -> list[Node]:
    x, options = (norm.x, norm.arguments) if norm else (chain.x, {})
    call = graph.call(quantize.OP, x, value(old).dtype, chain.granularity, zero_scale=0.0, **options)
    q = graph.call(operator.getitem, call, 0)
    if chain.in_blocks:
        *rows, k = graph.sizes(x)
        q = graph.reshape(
            q, [*rows, k // BLOCK if isinstance(k, int) else graph.call(operator.floordiv, k, BLOCK), BLOCK]
        )
    if not scales:
        return [q]

    scale = graph.call(operator.getitem, call, 1)
    if chain.granularity == "tensor":
        scale = graph.reshape(scale, [1] * value(x).ndim)
    elif chain.granularity == "block":
        scale = graph.call(aten.unsqueeze.default, scale, -1)
    if chain.squeezed:
        scale = graph.call(aten.squeeze.dims, scale, list(chain.squeezed))
    return [q, *(_build_form(form, chain.scale, scale, graph.at(form)) for form in scales)]


def _build_form(form: Node, theirs: Node, ours: Node, graph: Builder) -> Node:
    """Returns our scale in the shape and dtype that `form` gave the graph's own."""
    reshapes, node = [], form
    while node is not theirs:
        if not is_call(node, CAST):
            reshapes.append(node)
        node = first_input(node)
    return graph.cast(graph.replay_reshapes(ours, reshapes[::-1]), value(form).dtype)
