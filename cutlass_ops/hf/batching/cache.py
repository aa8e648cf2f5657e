"""Where a layer's keys and values are in transformers' paged cache, whose classes differ between releases."""

from typing import Any, NamedTuple

from torch import Tensor


class Group(NamedTuple):
    """Layers that keep a token in the same row, each of its own tensors."""

    number: int  # in a batch's lists of rows, and in its block table
    window: int | None  # If there is one, a sequence's rows are a ring of that many.
    page_size: int
    spare_row: int  # takes the writes of padding

    @property
    def kind(self) -> str:
        return "full_attention" if self.window is None else "sliding_attention"


def locate(cache: Any, layer: int) -> tuple[Group, Tensor, Tensor]:
    """Returns the layer's group, and its keys and values as `[rows, Hkv, D]`, in whole pages."""
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        window = getattr(allocator, "sliding_window", None)
        group = Group(allocator.index, window, allocator.tokens_per_page, allocator.write_trash_index)
        k, v = allocator._kv_token_views[layer]
        return group, k[: len(v)], v
    number, place = cache.layer_index_to_group_indices[layer]
    window = cache.sliding_windows[layer]
    group = Group(number, None if window == 1 else window, cache.block_size, cache.write_trash_index)
    return group, cache.key_cache[place], cache.value_cache[place]


def token_shapes(model: Any) -> list[tuple[int, int] | None]:
    """Returns the `(Hkv, D)` that the cache will have for each layer, or None if it will hold nothing of that layer."""
    from transformers.generation.continuous_batching import cache

    config = model.config.get_text_config()
    if not hasattr(cache, "hook_cached_tensor_meta"):
        return [(cache.find_num_kv_heads(config), cache.find_head_dim(config))] * config.num_hidden_layers
    shapes = {layer: k[0] for layer, (k, _) in cache.hook_cached_tensor_meta(model, num_tokens=2).items()}
    return [(shapes[i][1], shapes[i][3]) if i in shapes else None for i in range(config.num_hidden_layers)]
