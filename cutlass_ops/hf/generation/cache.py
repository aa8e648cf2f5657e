"""The cache that compiled passes use, and its exchange with transformers' own. `stand_ins` describes the layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as stock

from cutlass_ops.hf.generation.narrowing import as_bytes, converted
from cutlass_ops.hf.generation.program import Program
from cutlass_ops.hf.generation.stand_ins import ages, take
from cutlass_ops.hf.generation.template import Copy, Description
from cutlass_ops.hf.generation.tracing import Attention, Borrowed, Entry, Recurrent
from cutlass_ops.hf.generation.workspace import Workspace
from cutlass_ops.kernels.runtime.layout import round_up
from cutlass_ops.lowering.capturable import NotCapturableError

GROWTH = 256  # the fewest slots that the cache grows by

_FULL = (stock.DynamicLayer, stock.StaticLayer)
_SLIDING = (stock.DynamicSlidingWindowLayer, stock.StaticSlidingWindowLayer)
_RECURRENT = ("LinearAttentionLayer", "DummyLayer")


def entries_of(cache: Any, config: Any) -> tuple[Entry, ...]:
    if type(cache) not in (stock.DynamicCache, stock.StaticCache) or cache.offloading:
        raise NotCapturableError(f"its cache is {'an offloaded' if cache.offloading else 'a'} {type(cache).__name__}")
    if cache.layer_class_to_replicate is stock.DynamicLayer:  # It was made without a config.
        return (Attention(None),) * config.num_hidden_layers
    entries: list[Entry] = []
    for layer in cache.layers:
        if getattr(layer, "record_past", False):
            raise NotCapturableError("its cache records its past")
        if type(layer) in _FULL:
            entries.append(Attention(None))
        elif type(layer) in _SLIDING:
            entries.append(Attention(getattr(layer, "sliding_window", getattr(config, "sliding_window", None))))
        elif type(layer).__name__ in _RECURRENT:
            entries.append(Recurrent.of(layer))
        else:
            raise NotCapturableError(f"its cache has a {type(layer).__name__}")
    if not any(isinstance(entry, Attention) for entry in entries):
        raise NotCapturableError("it has no attention")
    return _with_borrowers(entries, config)


def _with_borrowers(entries: list[Entry], config: Any) -> tuple[Entry, ...]:
    """The last layers of a Gemma 4 each read the last entry of their own type."""
    if borrowers := getattr(config, "num_kv_shared_layers", 0):
        entries, kinds = entries[: config.num_hidden_layers - borrowers], config.layer_types
        sources = {kind: index for index, kind in enumerate(kinds[: len(entries)])}
        for kind in kinds[len(entries) :]:
            if kind not in sources or not isinstance(lender := entries[sources[kind]], Attention):
                raise NotCapturableError("a layer uses another layer's cache")
            entries[sources[kind]] = lender = lender._replace(lent_as=kind)
            entries.append(Borrowed(sources[kind], lender))
    return tuple(entries)


def stored_as(entries: tuple[Entry, ...], dtype: torch.dtype | None) -> tuple[Entry, ...]:
    """Returns the entries with their keys and values in this dtype. A recurrent state stays as it is."""
    return tuple(entry._replace(dtype=dtype) if isinstance(entry, Attention) else entry for entry in entries)


def length_of(cache: Any) -> int:
    """How many positions transformers' cache has seen, padding included."""
    return next((int(layer.get_seq_length()) for layer in cache.layers if type(layer) in (*_FULL, *_SLIDING)), 0)


def bucket(tokens: int) -> int:
    """A capacity for that many tokens. There are eight to each doubling."""
    step = max(GROWTH, 1 << max(tokens.bit_length() - 4, 0))
    return round_up(tokens, step)


class OwnedCache:
    """`states` has each layer's tensors. `padding` is how many of each sequence's first positions are not held."""

    def __init__(self, workspace: Workspace, program: Program, padding: Sequence[int], tokens: int) -> None:
        self._workspace, self._padding = workspace, padding
        self._entries, self.specs = program.entries, program.states
        self._dtype = program.entry.general.outputs[0].dtype  # of the hidden states
        self.capacity = bucket(tokens)
        self.states = [self._tensors(index) for index in range(len(self._entries))]
        # Attention with a mask multiplies unused slots by 0, so they must not hold NaN.
        torch._foreach_zero_([as_bytes(tensor) for state in self.states for tensor in state])

    def slots(self) -> list[int]:
        return list(map(self._slots, self._entries))

    def lengths(self, positions: int) -> Tensor:
        """How many tokens each sequence has among its first `positions`. It is on the host."""
        return torch.tensor([max(positions - padding, 0) for padding in self._padding])

    def reserve(self, tokens: int) -> None:
        """A ring does not wrap before it has all its slots, so every token keeps its own."""
        if tokens <= self.capacity:
            return
        self.capacity = bucket(tokens)
        for index, entry in enumerate(self._entries):
            if isinstance(entry, Attention) and self.states[index][0].shape[2] != self._slots(entry):
                held = [tensor.clone() for tensor in self.states[index]]
                self.states[index] = []  # Its memory is free for the larger buffers.
                self.states[index] = self._tensors(index)
                for tensor, old in zip(self.states[index], held, strict=True):
                    tensor[:, :, : old.shape[2]] = old
                    as_bytes(tensor)[:, :, old.shape[2] :] = 0

    def read(self, cache: Any, positions: int) -> None:
        """Takes over the contents of transformers' cache, which has seen that many positions."""
        lengths = self.lengths(positions).to(self._workspace.device)[:, None]
        places: dict[tuple[int, int], Tensor] = {}
        for entry, state, layer in zip(self._entries, self.states, cache.layers, strict=False):
            if isinstance(entry, Borrowed):  # They come last, and some releases give them no layer.
                break
            if isinstance(entry, Recurrent):
                for tensor, given in zip(state, Description(layer).tensors, strict=True):
                    tensor.copy_(given)
                continue
            slots, held = state[0].shape[2], min(positions, layer.keys.shape[2])
            count = min(slots, positions)
            if (slots, held) not in places:
                places[slots, held] = (held - 1 - ages(lengths, count, slots)).clamp(min=0)
            for tensor, given in zip(state, (layer.keys, layer.values), strict=True):
                if given.shape[0] != tensor.shape[0]:
                    raise ValueError(f"the cache holds {len(given)} sequences, but the input has {len(tensor)}")
                tensor[:, :, :count] = converted(take(given, places[slots, held]), tensor.dtype)

    def write(self, cache: Any, positions: int) -> None:
        """Brings transformers' cache up to that many positions. Those that no later token sees get any finite value."""
        device, start = self._workspace.device, length_of(cache)
        if start == positions:
            return
        own = self.lengths(positions).to(device)[:, None] + torch.arange(start - positions, 0, device=device)
        for index, (entry, state) in enumerate(zip(self._entries, self.states, strict=True)):
            if isinstance(entry, Recurrent):
                _write_recurrent(cache.layers[index], entry, state, positions)
            elif isinstance(entry, Attention):
                places = own.clamp(min=0) % state[0].shape[2]
                cache.update(*(converted(take(as_bytes(x), places).view(x.dtype), self._dtype) for x in state), index)

    def _slots(self, entry: Entry) -> int:
        return min(self.capacity, entry.ring) if isinstance(entry, Attention) and entry.ring else self.capacity

    def _tensors(self, index: int) -> list[Tensor]:
        sizes = {"batch": len(self._padding), "slots": self._slots(self._entries[index])}
        specs = enumerate(self.specs[index])
        return [self._workspace.tensor((index, place), spec.sized(sizes), spec.dtype) for place, spec in specs]


def _write_recurrent(layer: Any, entry: Recurrent, state: list[Tensor], positions: int) -> None:
    if Recurrent.of(layer) == entry:  # Its tensors keep their addresses, as a static cache promises.
        for tensor, theirs in zip(state, Description(layer).tensors, strict=True):
            theirs.copy_(tensor)
    else:
        vars(layer).update(vars(Copy(entry.template, [tensor.clone() for tensor in state], lambda _: None).value))
    if hasattr(layer, "cumulative_length_linear"):  # A compiled prompt does not count.
        layer.cumulative_length_linear.fill_(positions)
