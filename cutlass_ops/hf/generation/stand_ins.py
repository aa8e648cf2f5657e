"""The cache, mask and attention that a model is traced with.

The cache holds each sequence's real tokens from slot 0, without its padding, so that a length replaces the mask. New
tokens are padded on the left. A sliding window's cache is a ring, with position `p` in slot `p % slots`.
A model that needs more of its cache or its mask than this meets an error while it is traced.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.masking_utils import causal_mask_function, sdpa_mask, sliding_window_causal_mask_function

from cutlass_ops.hf.attention import FOR_OTHER_LAYERS, attention_forward, ops_take, prefill, prefill_takes
from cutlass_ops.hf.generation.narrowing import converted
from cutlass_ops.lowering.capturable import NotCapturableError
from cutlass_ops.ops.decode_attention import decode_attention

ATTENTION = "cutlass_ops_traced"
_FOR_OTHER_LAYERS = ("position_ids", "position_embeddings", "sliding_window", "logits_to_keep")

traced_slots: ContextVar["Slots"] = ContextVar("traced_slots")


class Unknown:
    """A value that compiled code must not depend on. It can be passed on, and nothing else."""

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
    """What the model sees outside its layers. While it is traced, the number of `past` positions is unknown."""

    def __init__(self, past: int | None = None) -> None:
        super().__init__(layers=[])
        self._past = past

    def get_seq_length(self, layer_idx: int = 0) -> int | Unknown:
        return Unknown("the cache's length") if self._past is None else self._past

    get_query_offset = get_seq_length

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return self._past != 0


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
    """One layer's keys and values, `[B, H, slots, D]`. Of each sequence's `lengths` tokens, `counts` are new.

    The layer sees them in `dtype`. If they are stored in FP8, only a step's attention reads them as they are.
    """

    def __init__(
        self, keys: Tensor, values: Tensor, lengths: Tensor, counts: Tensor, ring: int | None, dtype: torch.dtype
    ) -> None:
        self._stores, self._lengths, self._counts, self._ring = (keys, values), lengths, counts, ring
        self._dtype = dtype
        self._new: tuple[Tensor, ...] = ()
        self._visible: tuple[Tensor, ...] = ()
        self.applies_softcap = True
        self.is_attended = False

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        if self._visible:
            raise NotCapturableError("a layer writes its cache twice")
        batch, queries, self._new = keys.shape[0], keys.shape[2], (keys, values)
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
            store[rows, :, places] = converted(new.transpose(1, 2), store.dtype)
        return self.borrow()

    def borrow(self) -> tuple[Tensor, ...]:
        """Takes the place of `update`, where an earlier layer has written this step's token."""
        self._visible = tuple(converted(store, self._dtype) for store in self._stores)
        return self._visible

    def holds(self, tensors: tuple[Tensor, ...]) -> bool:
        return list(map(id, tensors)) == list(map(id, self._visible))

    def _unroll_ring(self, new: tuple[Tensor, Tensor], lengths: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        """The ring's tokens in order and then the new ones, which may overwrite keys that the first of them need."""
        slots, queries = self._stores[0].shape[2], new[0].shape[2]
        past = lengths - counts
        kept = past.clamp(max=slots)
        places = torch.arange(slots + queries, device=lengths.device)
        fresh = (slots + queries - counts + places - kept).clamp(max=slots + queries - 1)
        sources = torch.where(places < kept, (past - kept + places) % slots, fresh)
        as_cached = (converted(converted(x, self._stores[0].dtype), x.dtype) for x in new)
        ordered = tuple(take(torch.cat(pair, 2), sources) for pair in zip(self.borrow(), as_cached, strict=True))
        for store, tokens in zip(self._stores, ordered, strict=True):
            last = take(tokens, (kept + counts - 1 - ages(lengths, slots, slots)).clamp(min=0))
            store.copy_(converted(last, store.dtype))
        self._lengths = (kept + counts)[:, 0].int()
        return ordered

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: CausalMask | Tensor,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Returns `[B, Q, Hq, D]`. The layer may have projected the cached tensors, as latent attention does."""
        if not self._visible or k.shape[2] != self._visible[0].shape[2]:
            raise NotCapturableError("a layer attends to other keys than those in its cache")
        self.is_attended = True
        is_step, softcap = q.shape[2] == 1, softcap if self.applies_softcap else None
        masked = partial(attention_forward, module, q, scaling=scale, softcap=softcap, s_aux=sinks)
        if isinstance(mask, Tensor):  # It is over the new tokens, and there are no others.
            if k is not self._visible[0] or v is not self._visible[1]:
                raise NotCapturableError("its mask is neither causal nor a sliding window")
            return masked(self._new[0], self._new[1], mask)[0]
        if self._ring is not None and (mask.window != self._ring or k is not self._visible[0]):
            raise NotCapturableError("a layer's attention does not match its cache's sliding window")
        window, width = None if is_step and self._ring is not None else mask.window, v.shape[3]
        options: dict[str, Any] = {"seqlens": self._lengths, "scale": scale, "window": window, "causal": True}
        if not is_step and prefill_takes(q, k, v):
            return prefill(q, k, v, sinks, softcap=softcap, **options).transpose(1, 2).contiguous()
        if not (ops_take(q, k, k) and width <= k.shape[3] and v.dtype == k.dtype and (is_step or softcap is None)):
            return masked(k, v, self._mask(q.shape[2], k.shape[2], window))[0]
        # Latent attention has narrower values. SDPA would read every slot, and cuDNN compiles for each new size.
        v = v if width == k.shape[3] else F.pad(v, (0, k.shape[3] - width))
        if is_step:
            k, v = self._stores if self.holds((k, v)) else (k, v)
            out = cast(Tensor, decode_attention(q, k, v, softcap=softcap, sinks=sinks, **options))
        else:
            out = prefill(q, k, v, sinks, **options)
        return (out if width == k.shape[3] else out[..., :width]).transpose(1, 2).contiguous()

    def _mask(self, queries: int, slots: int, window: int | None) -> Tensor:
        """Padding sees the first slot, so that it gives no NaN."""
        device = self._lengths.device
        positions = (self._lengths[:, None] - queries + torch.arange(queries, device=device)).clamp(min=0)
        behind = positions[:, None, :, None] - torch.arange(slots, device=device)
        return behind >= 0 if window is None else (behind >= 0) & (behind < window)


class Lent:
    """The mapping in which one layer puts its keys and values under `name`, and from which later ones take them."""

    def __init__(self, slots: Slots, name: str | None, is_borrower: bool) -> None:
        self._slots, self._name, self._is_borrower = slots, name, is_borrower
        self.is_as_expected = name is None

    def __setitem__(self, name: str, tensors: tuple[Tensor, ...]) -> None:
        if self._name is not None:
            self.is_as_expected = name == self._name and not self._is_borrower and self._slots.holds(tensors)

    def __getitem__(self, name: str) -> tuple[Tensor, ...]:
        if name != self._name or not self._is_borrower:
            raise NotCapturableError("a layer uses another layer's cache")
        self.is_as_expected = True
        return self._slots.borrow()


def take(tokens: Tensor, places: Tensor) -> Tensor:
    """`[B, H, N, D]` from `tokens`, at each sequence's own `[B, N]` places."""
    return tokens.gather(2, places[:, None, :, None].expand(-1, tokens.shape[1], -1, tokens.shape[3]))


def ages(lengths: Tensor, count: int, slots: int) -> Tensor:
    """For the first `count` slots, how many tokens came after the one held there. `lengths` is `[B, 1]`."""
    return (lengths - 1 + slots - torch.arange(count, device=lengths.device)) % slots


def _make_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **options: Any) -> object:
    """Any other mask, as over an image's tokens, is written out, where the model itself runs on an empty cache."""
    if mask_function is causal_mask_function:
        return CausalMask(None)
    if local_size and _definition(mask_function) == _definition(sliding_window_causal_mask_function(local_size)):
        return CausalMask(local_size)
    if isinstance(options.get("q_offset"), int) and options["q_offset"] == 0:
        return sdpa_mask(mask_function=mask_function, **options | {"allow_is_causal_skip": False})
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
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    is_written_out = isinstance(attention_mask, Tensor) and attention_mask.dtype == torch.bool and query.shape[2] != 1
    if not (isinstance(attention_mask, CausalMask) or is_written_out):
        raise NotCapturableError("its mask is neither causal nor a sliding window")
    if dropout:
        raise NotCapturableError("it draws random numbers, as dropout does outside model.eval()")
    for name, given in others.items():
        is_unread = name in _FOR_OTHER_LAYERS or (isinstance(given, Unknown) and name in FOR_OTHER_LAYERS)
        if not (given is None or isinstance(given, (bool, LayerCache)) or is_unread):
            raise NotCapturableError(f"its attention takes {name}")
    return traced_slots.get().attend(module, query, key, value, attention_mask, scaling, softcap, s_aux), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _make_mask)
