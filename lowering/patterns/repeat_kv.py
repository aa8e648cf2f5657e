"""K and V copied once for each query head of their group, which our attention reads without a copy."""

from torch.fx import Node

from cutlass_ops.lowering.nodes import RESHAPES, aten, first_input, is_call, same_shape, value


def undo_repeat_kv(keys: Node, values: Node) -> tuple[Node, Node]:
    """Returns the keys and values before their heads were repeated, or as they came unless both were, alike."""
    few_keys, few_values = _before_repeat(keys), _before_repeat(values)
    if few_keys is None or few_values is None or not same_shape(value(few_keys).shape[:2], value(few_values).shape[:2]):
        return keys, values
    return few_keys, few_values


def _before_repeat(repeated: Node) -> Node | None:
    batch, heads, length, head_size = value(repeated).shape
    if is_call(repeated, aten.expand.default):
        single = first_input(repeated)
        return single if same_shape(value(single).shape, (batch, 1, length, head_size)) else None

    # reshape(clone(expand(unsqueeze(x, 2)))), with no clone where x has one head.
    if not is_call(repeated, *RESHAPES):
        return None
    expanded = first_input(repeated)
    if is_call(expanded, aten.clone.default):
        expanded = first_input(expanded)
    if not is_call(expanded, aten.expand.default):
        return None
    unsqueezed = first_input(expanded)
    if not is_call(unsqueezed, aten.unsqueeze.default) or unsqueezed.args[1] not in (2, -3):
        return None
    source = first_input(unsqueezed)
    if value(source).ndim != 4 or value(expanded).ndim != 5:
        return None
    kv_heads, group = value(source).shape[1], value(expanded).shape[2]
    is_repeat = same_shape(value(source).shape, (batch, kv_heads, length, head_size)) and same_shape(
        (*value(expanded).shape, heads), (batch, kv_heads, group, length, head_size, kv_heads * group)
    )
    return source if is_repeat else None
