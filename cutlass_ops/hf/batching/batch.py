"""One step of continuous batching: each layer writes its new tokens to the paged cache, and attends to it in place.

A CUDA graph replays a step for other requests, so the host reads only what transformers keys its graphs by: the
tensors' sizes, and the most queries and keys of a request.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_ops
from cutlass_ops.hf.attention import PagedCall, prefill
from cutlass_ops.hf.batching.cache import Group, locate
from cutlass_ops.ops.attend import packed
from cutlass_ops.ops.decode_attention import MAX_QUERIES


class Batch:
    """Takes the arguments that transformers' manager has prepared for the model."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._layouts: dict[tuple[Group, bool], Layout] = {}

    @torch.compiler.disable  # Inductor would copy the whole cache to write to a view of it.
    def __call__(self, call: PagedCall) -> Tensor:
        """Returns the layer's output, `[1, T, Hq, D]`."""
        if not call.is_plain:
            raise ValueError("continuous batching takes causal attention with no mask, bias or dropout")
        group, *caches = locate(self._arguments["cache"], call.module.layer_idx)
        key = group, call.softcap is not None
        if key not in self._layouts:
            self._layouts[key] = Layout(self._arguments, *key, len(caches[0]))
        layout = self._layouts[key]
        k, v = (
            layout.write(cache, new[0].transpose(0, 1)) for cache, new in zip(caches, (call.k, call.v), strict=True)
        )

        def attend(q: Tensor, tiles: packed.Tiles) -> Any:
            options: dict[str, Any] = dict(
                seqlens=tiles.seqlens, page_table=tiles.page_table, scale=call.scale, window=group.window, causal=True
            )
            if tiles.is_decode:
                return cutlass_ops.decode_attention(q, k, v, softcap=call.softcap, sinks=call.sinks, **options)
            return prefill(q, k, v, call.sinks, **options)

        return layout.packing.attend(call.q[0].transpose(0, 1), attend)[0][None]


class Layout:
    """Where a group of layers writes and reads in this step. It is worked out once, on the device.

    transformers gives a block table if every request decodes, and otherwise lists the row of every key.
    """

    def __init__(self, arguments: dict[str, Any], group: Group, has_softcap: bool, rows: int) -> None:
        def given(*names: str) -> Any:
            value = next(arguments[name] for name in names if name in arguments)
            return value[group.kind] if isinstance(value, dict) else value

        tokens = arguments["input_ids"].shape[1]
        most_queries, most_keys = given("max_length_q", "max_seqlen_q"), given("max_length_k", "max_seqlen_k")
        q_bounds, k_bounds = packed.in_order(given("cu_seq_lens_q"), tokens), given("cu_seq_lens_k").long()
        self._group, self._rows = group, rows
        self._page_size = group.page_size & -group.page_size  # Our pages are a power of two.
        self._gathered: tuple[Tensor, Tensor] | None = None  # the rows to copy, and the new tokens' places in the copy

        if arguments["block_table"] is not None:
            table = self._from_blocks(arguments["block_table"][group.number].long(), q_bounds, k_bounds, tokens)
        else:
            self._written = self._or_spare(arguments["write_index"][group.number])
            read = arguments["read_index"][group.number]
            read = read if len(read) else self._written  # No request has a past.
            if group.window is None:
                table = _listed(read, k_bounds, most_keys, self._page_size)
            else:
                table = self._from_ring(read, q_bounds, k_bounds, most_queries, group.window)
        table = table.clamp(-1, torch.iinfo(torch.int32).max).int()
        most_queries = min(most_queries, MAX_QUERIES) if has_softcap else most_queries  # `attention` has no softcap.
        self.packing = packed.Packing(q_bounds, tokens, k_bounds.diff(), table, self._page_size, True, most_queries)

    def write(self, cache: Tensor, new: Tensor) -> Tensor:
        """Writes the new keys or values, and returns the pages to attend to."""
        if self._gathered is None:
            pages = cache.unflatten(0, (-1, self._page_size)).transpose(1, 2)
        else:
            rows, places = self._gathered
            pages = packed.row_pages(cache.index_select(0, rows).index_copy_(0, places, new))
        cache.index_copy_(0, self._written, new)
        return pages

    def _from_blocks(self, blocks: Tensor, q_bounds: Tensor, k_bounds: Tensor, tokens: int) -> Tensor:
        size = self._group.page_size
        sequence, is_real = _sequences(q_bounds, tokens)
        position = k_bounds.diff()[sequence] - 1
        inside = position.clamp(0, size * blocks.shape[1] - 1)
        row = blocks[sequence, inside // size] * size + inside % size
        self._written = self._or_spare(row.where(is_real & (position == inside), -1))
        parts = size // self._page_size
        return (blocks[:, :, None] * parts + torch.arange(parts, device=blocks.device)).flatten(1)

    def _from_ring(self, read: Tensor, q_bounds: Tensor, k_bounds: Tensor, most_queries: int, window: int) -> Tensor:
        """A ring's list holds placeholders for the new tokens."""
        sequence, is_real = _sequences(q_bounds, len(self._written))
        places = (k_bounds - q_bounds)[1:][sequence] + torch.arange(len(sequence), device=read.device)
        places = places.where(is_real & (places >= 0) & (places < len(read)), len(read))
        rows, most_keys = self._or_spare(F.pad(read, (0, packed.ROW_PAGE))), min(window - 1 + most_queries, len(read))
        if most_queries == 1:  # The new token takes the row of the one that has just left the window.
            self._page_size = 1
            return _listed(rows.index_copy_(0, places, self._written), k_bounds, most_keys, 1)
        # Later tokens overwrite keys that earlier ones still see, so the windows are copied first.
        self._page_size, self._gathered = packed.ROW_PAGE, (rows, places)
        return packed.row_page_table(k_bounds[:-1], most_keys)

    def _or_spare(self, rows: Tensor) -> Tensor:
        return rows.where((rows >= 0) & (rows < self._rows), self._group.spare_row)


def _sequences(q_bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns each token's sequence, and whether it is in one. Padding is not."""
    token = torch.arange(tokens, device=q_bounds.device)
    return torch.bucketize(token, q_bounds[1:-1], right=True), token < q_bounds[-1]


def _listed(rows: Tensor, k_bounds: Tensor, most_keys: int, page_size: int) -> Tensor:
    """Returns the page table of sequences whose keys are in these rows."""
    firsts = k_bounds[:-1, None] + torch.arange(0, most_keys, page_size, device=rows.device)
    return rows[firsts.clamp(0, len(rows) - 1)] // page_size
