"""`fused_decode_attention`: one new token is prepared, written to the cache, and attends. Only the pass calls it."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.append import HEAD_MULTIPLE, MAX_RATIO, Append
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.checks import FLOATS, INDICES, check_tensor, refuse_shape
from cutlass_ops.ops.decode_attention import DecodeAttention
from cutlass_ops.ops.operator import Call, Launch, Operator, Output
from cutlass_ops.ops.rms_norm import EPS, check_norm, normalized
from cutlass_ops.ops.schema import Mutated, SymbolicInt

_E4M3 = torch.float8_e4m3fn


@dataclass
class FusedDecodeAttention(Call):
    """The heads of `q` and `k` take their RMS norms and then the rotary embedding, in fp32, and are rounded once.

    Sequence `b` then has `k` and `v` in slot `positions[b] + position_offset` of the caches, modulo their capacity if
    it `wraps`. A negative slot counts from the end. One that is out of range fails an assertion on the device.
    A cache in e4m3 gets them rounded once more, and saturated.

    The embedding turns the first `rotary` columns. A pair is two adjacent columns if `interleaved`, and otherwise one
    from each half. `cos` and `sin` are `[B, rotary]`, or `[B, rotary / 2]` with an entry for each pair.
    The fields from `seqlens` on are those of `decode_attention`.
    """

    q: Tensor  # [B, Hq, 1, D]
    k: Tensor  # [B, Hkv, 1, D]
    v: Tensor
    k_cache: Mutated
    v_cache: Mutated
    positions: Tensor
    position_offset: int = 0
    wraps: bool = False
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = EPS
    adds_one: bool = False
    cos: Tensor | None = None
    sin: Tensor | None = None
    rotary: int = 0
    interleaved: bool = False
    seqlens: Tensor | None = None
    mask: Tensor | None = None
    scale: float | None = None
    window: SymbolicInt = None
    causal: bool | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    num_splits: int | None = None
    nan_if_masked: bool = False
    mask_plan: Tensor | None = None

    name = "fused_decode_attention"

    def check(self) -> list[Output]:
        q, device = self.q, self.q.device
        out, _ = self._attention(q).check()
        (batch, heads, queries, head_size), kv_heads = q.shape, self.k_cache.shape[1]
        if queries != 1 or head_size % HEAD_MULTIPLE or not 0 < heads <= MAX_RATIO * kv_heads:
            refuse_shape("q", q, f"[B, Hq, 1, D] with Hq at most {MAX_RATIO} Hkv, and D a multiple of {HEAD_MULTIPLE}")
        check_tensor("k_cache", self.k_cache, (q.dtype, _E4M3), device)
        for name, new in (("k", self.k), ("v", self.v)):
            check_tensor(name, new, (q.dtype,), device)
            if new.shape != (batch, kv_heads, 1, head_size):
                refuse_shape(name, new, f"[B, Hkv, 1, D] = [{batch}, {kv_heads}, 1, {head_size}]")
        check_tensor("positions", self.positions, INDICES, device)
        if self.positions.shape != (batch,):
            refuse_shape("positions", self.positions, f"[B] = [{batch}]")
        for name, weight in self._both("q_weight", "k_weight"):
            check_norm(q, name, weight, self.eps)
        tables = self._both("cos", "sin")
        if self.rotary % 2 or not 0 <= self.rotary <= head_size or bool(self.rotary) != bool(tables):
            raise ValueError(f"rotary is {self.rotary}; it must be even and at most D with cos and sin, and else 0")
        for name, table in tables:
            check_tensor(name, table, FLOATS, device)
            if table.ndim != 2 or table.shape[0] != batch or table.shape[1] not in (self.rotary, self.rotary // 2):
                refuse_shape(name, table, "[B, rotary] or [B, rotary / 2]")
        return [out]

    def reference(self, out: Tensor) -> None:
        slots, sequences = self.positions.long() + self.position_offset, torch.arange(len(out), device=out.device)
        slots = slots % self.k_cache.shape[2] if self.wraps else slots
        for cache, new in ((self.k_cache, self._prepared(self.k, self.k_weight)), (self.v_cache, self.v)):
            limit = torch.finfo(cache.dtype).max if cache.dtype == _E4M3 else torch.inf
            cache[sequences, :, slots] = new[:, :, 0].clamp(-limit, limit).to(cache.dtype)
        self._attention(self._prepared(self.q, self.q_weight)).reference(out)

    def launch(self, kernel: Launch, plan: Plan, out: Tensor) -> None:
        q, k, v = (x if x.stride(3) == 1 else plan.copy(x) for x in (self.q, self.k, self.v))
        append = replace(Append(**{field.name: getattr(self, field.name) for field in fields(Append)}), k=k, v=v)
        kernel(plan, replace(self._attention(q).request(out, None), append=append))

    def _attention(self, q: Tensor) -> DecodeAttention:
        return DecodeAttention(q, self.k_cache, self.v_cache, **{name: getattr(self, name) for name in OF_ATTENTION})

    def _prepared(self, heads: Tensor, weight: Tensor | None) -> Tensor:
        x = heads.float() if weight is None else normalized(heads, weight, self.eps, self.adds_one)
        if self.cos is None or self.sin is None:
            return x.to(heads.dtype)
        end, half = self.rotary, self.rotary // 2
        first, second = (slice(0, end, 2), slice(1, end, 2)) if self.interleaved else (slice(half), slice(half, end))
        turned = x.clone()
        for own, partner, sign in ((first, second, -1), (second, first, 1)):
            cos, sin = (t[:, None, None, own if t.shape[1] == end else slice(None)] for t in (self.cos, self.sin))
            turned[..., own] = x[..., own] * cos + sign * x[..., partner] * sin
        return turned.to(heads.dtype)

    def _both(self, *names: str) -> list[tuple[str, Tensor]]:
        """Returns two arguments that go together, or nothing."""
        given = [(name, tensor) for name in names if (tensor := getattr(self, name)) is not None]
        if given and (
            len(given) != 2 or (given[0][1].shape, given[0][1].dtype) != (given[1][1].shape, given[1][1].dtype)
        ):
            raise ValueError(f"{names[0]} and {names[1]} must both be None, or agree in shape and dtype")
        return given


OPERATOR = Operator(FusedDecodeAttention)
OP = OPERATOR.overload
OF_ATTENTION = tuple(OPERATOR.defaults)[list(OPERATOR.defaults).index("seqlens") :]
