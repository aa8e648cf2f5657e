"""Checks of `quantize` and `rms_norm`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import cutlass_ops
from cutlass_ops.cli.doctor.check import Check
from cutlass_ops.tuning.accuracy import Draw

_LENGTHS = (4088, 8184, 16376, 40001)  # for each number of runs that a thread holds, and for a row that is read twice


@dataclass(frozen=True, kw_only=True)
class Rows(Check):
    k: int
    granularity: str
    norm: bool

    def call(self, draw: Draw) -> Callable[[], Any]:
        x, weight = draw.normal((37, self.k), torch.bfloat16), draw.around((self.k,), 1, torch.bfloat16)
        if self.op == "rms_norm":
            return partial(cutlass_ops.rms_norm, x, weight)
        return partial(cutlass_ops.quantize, x, granularity=self.granularity, norm_weight=weight if self.norm else None)


def checks(op: str, specs: Sequence[Any], sm_count: int) -> Iterator[Check]:
    forms = [("row", True)]
    if op == "quantize":
        forms += [("row", False), ("block", True), ("block", False), ("tensor", False)]
    for (granularity, norm), k in itertools.product(forms, _LENGTHS):
        name = f"by {granularity}{', with a norm' * norm}, rows of {k}"
        yield Rows(op=op, name=name, k=k, granularity=granularity, norm=norm)
