"""The cache, mask and attention that a model is traced with.

The cache holds each sequence's real tokens from slot 0, without its padding, so that a length replaces the mask. New
tokens are padded on the left. A sliding window's cache is a ring, with position `p` in slot `p % slots`.
A model that needs more of its cache or its mask than this meets an error while it is traced.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from cutlass_ops.hf.attention import attention_forward, ops_take, prefill
from cutlass_ops.lowering.capturable import NotCapturableError
from cutlass_ops.ops.decode_attention import decode_attention

ATTENTION = "cutlass_ops_traced"
_FOR_OTHER_LAYERS = ("position_ids", "position_embeddings", "sliding_window", "logits_to_keep")

traced_slots: ContextVar["Slots"] = ContextVar("traced_slots")


class Unknown:
    """A number that compiled code must not depend on. It can be passed on, and nothing else."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: object) -> NoReturn:
        raise NotCapturableError(f"it computes with {self._what}")

    __bool__ = __index__ = __hash__ = __str__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse


@dataclass(frozen=True)
class CausalMask:
    window: int | None


class OuterCache(Cache):
    """What the model sees outside its layers."""

    def __init__(self, has_past: bool) -> None:
        super().__init__(layers=[])
        self._has_past = has_past

    def get_seq_length(self, layer_idx: int = 0) -> Unknown:
        return Unknown("the cache's length")

    get_query_offset = get_seq_length

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return self._has_past


class LayerCache:
    """What one layer sees: a `Cache` in which only its own entry exists."""

    def __init__(self, index: int | Unknown, entry: object) -> None:
        self._index, self._cache = index, Cache(layers=[entry])
        self.layers = self

    def __getitem__(self, index: object) -> object:
        if index is not self._index and index != self._index:
            raise NotCapturableError("a layer uses another layer's cache")
        return self._cache.layers[0]

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._cache, name)
        if not callable(method):
            raise NotCapturableError(f"a layer reads the cache's {name}")

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(method).bind(*args, **kwargs)
            if bound.arguments.get("layer_idx") is not None:
                self[bound.arguments["layer_idx"]]
                bound.arguments["layer_idx"] = 0
            return Unknown("the cache's length") if name == "get_seq_length" else method(*bound.args, **bound.kwargs)

        return call


class Slots:
    """One layer's keys and values, `[B, H, slots, D]`. Of each sequence's `lengths` tokens, `counts` are new."""

    def __init__(self, keys: Tensor, values: Tensor, lengths: Tensor, counts: Tensor, ring: int | None) -> None:
        self._stores, self._lengths, self._counts, self._ring = (keys, values), lengths, counts, ring
        self._visible: tuple[Tensor, ...] = ()
        self.applies_softcap = True
        self.is_attended = False

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        if self._visible:
            raise NotCapturableError("a layer writes its cache twice")
        batch, queries = keys.shape[0], keys.shape[2]
        lengths, counts = self._lengths[:, None].long(), self._counts[:, None].long()
        if queries == 1:
            places = lengths - 1 if self._ring is None else (lengths - 1) % self._stores[0].shape[2]
        elif self._ring is None:
            # Padding goes after the last token, where nothing reads it.
            places = lengths - counts + (torch.arange(queries, device=keys.device) + counts) % queries
        else:
            self._visible = self._unroll_ring((keys, values), lengths, counts)
            return self._visible
        rows = torch.arange(batch, device=keys.device)[:, None]
        for store, new in zip(self._stores, (keys, values), strict=True):
            store[rows, :, places] = new.transpose(1, 2)
        self._visible = self._stores
        return self._visible

    def _unroll_ring(self, new: tuple[Tensor, Tensor], lengths: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        """The ring's tokens in order and then the new ones, which may overwrite keys that the first of them need."""
        slots, queries = self._stores[0].shape[2], new[0].shape[2]
        past = lengths - counts
        kept = past.clamp(max=slots)
        places = torch.arange(slots + queries, device=lengths.device)
        fresh = (slots + queries - counts + places - kept).clamp(max=slots + queries - 1)
        sources = torch.where(places < kept, (past - kept + places) % slots, fresh)
        ordered = tuple(take(torch.cat(pair, 2), sources) for pair in zip(self._stores, new, strict=True))
        for store, tokens in zip(self._stores, ordered, strict=True):
            store.copy_(take(tokens, (kept + counts - 1 - ages(lengths, slots, slots)).clamp(min=0)))
        self._lengths = (kept + counts)[:, 0].int()
        return ordered

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Returns `[B, Q, Hq, D]`. The layer may have projected the cached tensors, as latent attention does."""
        if not self._visible or k.shape[2] != self._visible[0].shape[2]:
            raise NotCapturableError("a layer attends to other keys than those in its cache")
        if self._ring is not None and (window != self._ring or k is not self._visible[0]):
            raise NotCapturableError("a layer's attention does not match its cache's sliding window")
        self.is_attended = True
        is_step, softcap = q.shape[2] == 1, softcap if self.applies_softcap else None
        window = None if is_step and self._ring is not None else window
        if not (ops_take(q, k, v) and (is_step or softcap is None)):
            mask = self._mask(q.shape[2], k.shape[2], window)
            return attention_forward(module, q, k, v, mask, scaling=scale, softcap=softcap, s_aux=sinks)[0]
        options: dict[str, Any] = {"seqlens": self._lengths, "scale": scale, "window": window, "causal": True}
        if is_step:
            out = cast(Tensor, decode_attention(q, k, v, softcap=softcap, sinks=sinks, **options))
        else:
            out = prefill(q, k, v, sinks, **options)
        return out.transpose(1, 2).contiguous()

    def _mask(self, queries: int, slots: int, window: int | None) -> Tensor:
        """Padding sees the first slot, so that it gives no NaN."""
        device = self._lengths.device
        positions = (self._lengths[:, None] - queries + torch.arange(queries, device=device)).clamp(min=0)
        behind = positions[:, None, :, None] - torch.arange(slots, device=device)
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)


def take(tokens: Tensor, places: Tensor) -> Tensor:
    """`[B, H, N, D]` from `tokens`, at each sequence's own `[B, N]` places."""
    return tokens.gather(2, places[:, None, :, None].expand(-1, tokens.shape[1], -1, tokens.shape[3]))


def ages(lengths: Tensor, count: int, slots: int) -> Tensor:
    """For the first `count` slots, how many tokens came after the one held there. `lengths` is `[B, 1]`."""
    return (lengths - 1 + slots - torch.arange(count, device=lengths.device)) % slots


def _make_mask(*_: object, mask_function: Callable[..., Any], local_size: int | None = None, **__: object) -> object:
    if mask_function is causal_mask_function:
        return CausalMask(None)
    if local_size and _definition(mask_function) == _definition(sliding_window_causal_mask_function(local_size)):
        return CausalMask(local_size)
    return Unknown("a mask that is neither causal nor a sliding window")


def _definition(value: Any) -> object:
    """Equal for two closures of the same code over the same values."""
    if isinstance(value, tuple):
        return tuple(map(_definition, value))
    if inspect.isfunction(value):
        return value.__code__, [_definition(cell.cell_contents) for cell in value.__closure__ or ()]
    return value if isinstance(value, int) else id(value)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, CausalMask):
        raise NotCapturableError("its mask is neither causal nor a sliding window")
    if dropout:
        raise NotCapturableError("it draws random numbers, as dropout does outside model.eval()")
    for name, given in others.items():
        if not (given is None or isinstance(given, (bool, LayerCache)) or name in _FOR_OTHER_LAYERS):
            raise NotCapturableError(f"its attention takes {name}")
    return traced_slots.get().attend(module, query, key, value, attention_mask.window, scaling, softcap, s_aux), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _make_mask)
