"""`grouped_mm` in Inductor's IR."""

from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, dense_layout, with_innermost
from cutlass_ops.lowering.lowerings.grouped_padding import PADS_ROWS, padded_layout
from cutlass_ops.lowering.nodes import hint, value
from cutlass_ops.ops import grouped_mm
from cutlass_ops.ops.checks import HALF


def _lower(given: dict[str, Any]) -> Any:
    is_half = given["a"].get_dtype() in HALF
    a = _readable(given["a"], -1, either_layout=is_half and given["gather"] is None)
    b = _readable(given["b"], -2, either_layout=is_half)
    m = a.get_size()[-2] if given["gather"] is None else given["gather"].get_size()[0]
    n = b.get_size()[-1] // (2 if given["gated"] else 1)
    groups = (a if given["offs"] is None else given["offs"]).get_size()[0]
    sizes = [groups, m, n] if len(a.get_size()) == len(b.get_size()) else [m, n]
    make_layout = padded_layout if V.graph.current_node.meta.get(PADS_ROWS) else dense_layout
    layout = make_layout(a.get_device(), value(V.graph.current_node).dtype, sizes)
    options = {name: x for name, x in given.items() if x is not None and name not in ("a", "b", "out_dtype")}
    return call_kernel("grouped_mm", layout, a=a, b=b, **options)


def _readable(operand: Any, k_dim: int, either_layout: bool) -> Any:
    """The operand with K innermost, unless it already lies the other way round and the kernel can read that too."""
    operand = ir.ExternKernel.realize_input(operand)
    is_decided = not isinstance(operand.get_layout(), ir.FlexibleLayout)
    other_dim = -1 if k_dim == -2 else -2
    if either_layout and is_decided and V.graph.sizevars.statically_known_equals(operand.get_stride()[other_dim], 1):
        return operand
    return with_innermost(operand, len(operand.get_size()) + k_dim)


def problem(given: dict[str, Any]) -> dict[str, object]:
    """The sizes of the whole call. As in the kernel, groups of columns count as groups of rows of the transpose."""
    a, b, offs, gather = (given.get(name) for name in ("a", "b", "offs", "gather"))
    assert a is not None and b is not None
    groups = hint((a if offs is None else offs).shape[0])
    m, n = hint(a.shape[-2] if gather is None else gather.shape[0]), hint(b.shape[-1])
    if a.ndim > b.ndim:
        m, n = n, m
    elif a.ndim == b.ndim:
        m *= groups
    k = hint(a.shape[-1]) // (max(groups, 1) if a.ndim == b.ndim == 2 else 1)
    return {"m": m, "n": n, "k": k, "groups": groups, "dtype": a.dtype, "fast_accum": given["fast_accum"]}


LOWERING = Lowering(grouped_mm.OP, grouped_mm.run_into, _lower, problem)
