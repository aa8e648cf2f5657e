"""Checks of `decode_attention` and `attention`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.cli.doctor.check import Check
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.tuning.accuracy import Draw

_KV_HEADS, _PAGE = 2, 16
_DECODE_LENGTHS = (4112, 0, 1, 2500, 129, 4033)
_PREFILL_LENGTHS = (720, 0, 1, 385)


@dataclass(frozen=True, kw_only=True)
class Attention(Check):
    features: Features
    ratio: int
    queries: int
    lengths: tuple[int, ...]  # The first is the capacity.
    options: tuple[tuple[str, Any], ...] = ()

    def call(self, draw: Draw) -> Callable[[], Any]:
        features, batch, capacity, heads = self.features, len(self.lengths), self.lengths[0], _KV_HEADS * self.ratio
        q = draw.normal((batch, heads, self.queries, features.head_size), features.q)
        shape = (batch * capacity // _PAGE, _KV_HEADS, _PAGE) if features.page_table else (batch, _KV_HEADS, capacity)
        k, v = (draw.normal((*shape, features.head_size), features.cache) for _ in range(2))
        more: dict[str, Any] = dict(self.options, return_lse=True)
        if features.seqlens:
            more["seqlens"] = draw.given(self.lengths, features.seqlens)
        if features.page_table:
            more["page_table"] = draw.permutation(len(k), features.page_table).view(batch, -1)
        elif features.seqlens:
            for sequence, length in enumerate(self.lengths):
                k[sequence, :, length:] = v[sequence, :, length:] = torch.nan
        if features.mask:
            more["bias" if self.op == "attention" else "mask"] = self._mask(draw, features.mask)
        if features.sinks:
            more["sinks"] = draw.normal((heads,), features.sinks)
        if features.softcap:
            more["softcap"] = 2.0
        if features.cache.itemsize == 1:
            more |= {"k_scale": draw.around((_KV_HEADS,), 1), "v_scale": draw.around((), 1)}
        return partial(getattr(cutlass_ops, self.op), q, k, v, **more)

    def _mask(self, draw: Draw, dtype: torch.dtype) -> Tensor:
        """Returns a mask that drops single keys, and the whole tiles past each length."""
        shape = (len(self.lengths), 1, 1 if self.features.mask_by_key else self.queries, self.lengths[0])
        keep = draw.integers(shape, torch.bool, 0, 3)
        for sequence, length in enumerate(self.lengths):
            keep[sequence, ..., length:] = False
        return keep if dtype == torch.bool else draw.normal(shape, dtype).masked_fill(~keep, -torch.inf)


def decode_checks(op: str, specs: Sequence[Any], sm_count: int) -> Iterator[Check]:
    for spec in specs:
        check = _decode(f"{spec.name}, {_terms(spec.features)}", spec.features, spec.rows)
        yield check
        options = ("window", 300), ("scale", 0.2), ("num_splits", 3)
        yield replace(check, name=f"{check.name}, with a window, a scale and splits", options=options)
    bf16, fp16, int32 = torch.bfloat16, torch.float16, torch.int32
    for features in (
        Features(fp16, fp16, 128, int32, None, int32, sinks=torch.float32, softcap=True),
        Features(fp16, torch.float8_e5m2, 72, torch.int64),
        Features(bf16, torch.float8_e4m3fn, 256, int32, None, int32),
        Features(bf16, bf16, 96, mask=bf16),
        Features(bf16, bf16, 128, mask=torch.bool),
    ):
        for rows in (7, 60):
            yield replace(_decode(f"{_terms(features)}, {rows} rows", features, rows), is_optional=True)


def prefill_checks(op: str, specs: Sequence[Any], sm_count: int) -> Iterator[Check]:
    common: dict[str, Any] = {"op": op, "ratio": 9, "queries": 300, "lengths": _PREFILL_LENGTHS}
    for spec in specs:
        check = Attention(name=f"{spec.name}, {_terms(spec.features)}", features=spec.features, **common)
        yield check
        options = ("causal", True), ("window", 200), ("scale", 0.2)
        yield replace(check, name=f"{check.name}, causal, with a window and a scale", options=options)
    features = Features(torch.float16, torch.float16, 72, mask=torch.float16)
    yield Attention(name=f"{_terms(features)}, dropout", features=features, options=(("dropout_p", 0.25),), **common)


def _decode(name: str, features: Features, rows: int) -> Attention:
    queries = min(rows // 2, 15)
    ratio = rows // queries
    return Attention(
        op="decode_attention", name=name, features=features, ratio=ratio, queries=queries, lengths=_DECODE_LENGTHS
    )


def _terms(features: Features) -> str:
    return " ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in vars(features).items() if value)
