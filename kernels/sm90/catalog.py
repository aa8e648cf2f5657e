"""The kernels that Hopper's launchers ask for most: every config, on aligned operands in bf16, e4m3 and int8."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.rows import Scales
from cutlass_ops.kernels.gemm.cute.records import CAPACITIES, TableSpec
from cutlass_ops.kernels.gemm.cute.spec import Variant
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale
from cutlass_ops.kernels.gemm.epilogue.term import Term
from cutlass_ops.kernels.gemm.formats.blockwise import Blockwise
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.sm90.decode import config as decode
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.heuristics import all_configs, all_grouped_configs, all_packed_configs, specify
from cutlass_ops.kernels.sm90.prefill import config as prefill
from cutlass_ops.kernels.sm90.rows.config import RowSpec

_BF16, _E4M3 = torch.bfloat16, torch.float8_e4m3fn
_FP8_MODES = ((_E4M3, False), (_E4M3, True))  # each a dtype, and whether its sums are promoted
_MODES = (*_FP8_MODES, (_BF16, False))
_GATE = Gate(activation="silu")
_HEAD_SIZES = (64, 128)
_PAGED: dict[str, Any] = {"seqlens": torch.int32, "page_table": torch.int32}
_RUNS = (1, 2, 4)


def specs(op: str, arch: str) -> Iterable[KernelSpec]:
    return _SPECS[op]()


def _dense(modes: Iterable[tuple[torch.dtype, bool]], *terms: Term, **fields: Any) -> Iterator[GemmSpec]:
    for dtype, promote in modes:
        variant = Variant.usual(dtype, *terms, promote=promote, **fields)
        for config in all_configs(promote, variant.epilogue.sides, variant.blockwise is not None):
            yield specify(variant, config)


def _scaled_mm() -> Iterator[KernelSpec]:
    yield from _dense((*_FP8_MODES, (torch.int8, False)))
    yield from _dense([(_E4M3, True)], format=Blockwise())


def _mixed_mm() -> Iterator[KernelSpec]:
    """Symmetric int4, int4 as GPTQ and AWQ store it, and int8 with a scale for each column."""
    forms = Packed(4, True, 128, _BF16), Packed(4, False, 128, _BF16, torch.int16), Packed(8, True, 0, _BF16)
    for packed, config in itertools.product(forms, all_packed_configs()):
        yield specify(Variant.usual(_BF16, *[] if packed.group else [ColumnScale(_BF16)], format=packed), config)


def _grouped(form: Form, *terms: Term, gather: torch.dtype | None = None) -> Iterator[GemmSpec]:
    for dtype, promote in _MODES:
        variant = Variant.usual(dtype, *terms, promote=promote, form=form, gather=gather)
        for config in all_grouped_configs(promote, variant.epilogue.sides, gather is not None):
            yield specify(variant, config)


def _grouped_mm() -> Iterator[KernelSpec]:
    """Plain, and as the two matmuls of a layer of experts."""
    yield from _grouped(Form.RAGGED_M)
    yield from _grouped(Form.RAGGED_M, _GATE, gather=torch.int64)
    yield from _grouped(Form.RAGGED_M, RowWeight(_BF16))


def _grouped_mm_list() -> Iterator[KernelSpec]:
    for spec in _grouped(Form.LIST):
        yield from (spec, TableSpec(spec, CAPACITIES[0]))


def _quantize() -> Iterator[KernelSpec]:
    forms = [
        *itertools.product((None, _BF16), (Scales.ROW, Scales.BLOCK)),
        (None, Scales.MEASURE),
        (None, Scales.TENSOR),
    ]
    for (weight, scales), runs in itertools.product(forms, _RUNS):
        yield RowSpec(_BF16, _E4M3, weight, scales, runs=runs, resident=True, aligned=True)


def _decode_attention() -> Iterator[KernelSpec]:
    forms: list[dict[str, Any]] = [{}, {"seqlens": torch.int32}, _PAGED, {"mask": torch.bool, "mask_by_key": True}]
    for cache, head_size, form in itertools.product((_BF16, _E4M3), _HEAD_SIZES, forms):
        yield from decode.all_specs(Features(_BF16, cache, head_size, **form))


def _attention() -> Iterator[KernelSpec]:
    for head_size, form in itertools.product(prefill.HEAD_SIZES, ({}, {"mask": torch.bool}, _PAGED)):
        yield prefill.choose(Features(_BF16, _BF16, head_size, **form), "mask" in form, "mask" in form)


_SPECS: dict[str, Callable[[], Iterable[KernelSpec]]] = {
    "scaled_mm": _scaled_mm,
    "mm": lambda: _dense([(_BF16, False)]),
    "dual_mm": lambda: _dense(_MODES, _GATE),
    "merged_mm": lambda: _dense(_MODES, form=Form.MERGED, members=3),
    "mixed_mm": _mixed_mm,
    "grouped_mm": _grouped_mm,
    "grouped_mm_list": _grouped_mm_list,
    "quantize": _quantize,
    "rms_norm": lambda: (RowSpec(_BF16, _BF16, _BF16, runs=runs, resident=True, aligned=True) for runs in _RUNS),
    "decode_attention": _decode_attention,
    "attention": _attention,
}
