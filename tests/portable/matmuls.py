"""Calls that between them reach every branch of the Triton matmul. Each takes a device, and judges its own result."""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from cutlass_ops.kernels.portable.gemm import heuristics, launch
from cutlass_ops.kernels.runtime import plan
from tests.grouped import BLOCKWISE, CLAMPED, FUSED, INTERLEAVED, check_grouped, check_list, grouped_inputs, list_inputs
from tests.helpers import (
    ACTIVATIONS,
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    check_scaled_mm,
    poison,
    restride,
    reversed_strides,
    scaled_mm_inputs,
)
from tests.layer import check_dual, check_merged, check_mm, dual_inputs, merged_inputs, mm_inputs
from tests.mixed import FORMATS, check_mixed, mixed_inputs
from tests.packed import check_dense, check_experts, check_fused

EPILOGUE = dict(bias=FP16, activation="silu", residual=BF16)
IN_BLOCKS = dict(scale_a="block", scale_b="block")
SIZES = (3, 0, 21)


def surrounded(inputs, **how):
    """With NaN all around each tensor."""
    return {name: restride(x, **how) if torch.is_tensor(x) else x for name, x in inputs.items()}


def scaled(device, m=7, n=48, k=144, offset=0, **options):
    check_scaled_mm(surrounded(scaled_mm_inputs(m, n, k, device, **options), offset=offset))


def plain(device, m=8, n=48, k=80, **options):
    check_mm(surrounded(mm_inputs(m, n, k, device, **options)))


def dual(device, m=7, n=48, k=144, **options):
    check_dual(surrounded(dual_inputs(m, n, k, device, **options)))


def merged(device, m=7, ns=(72, 0, 8, 16), k=144, **options):
    check_merged(merged_inputs(m, ns, k, device, **options))


def mixed(device, m=7, n=72, k=128, **options):
    check_mixed(mixed_inputs(m, n, k, device, **options))


def grouped(device, form="2Dx3D", sizes=SIZES, m=16, n=48, k=48, offs=None, **options):
    inputs = grouped_inputs(form, sizes, device, m=m, n=n, k=k, **options)
    if offs is not None:
        inputs["offs"] = torch.tensor(offs, dtype=torch.int32, device=device)
    if "gather" in inputs:
        inputs["gather"][:3] = torch.tensor([-1, len(inputs["a"]), -(2**31)])
    check_grouped(surrounded(inputs))


def grouped_beside_nan(device, form, **options):
    """Only the last group is clean, and it starts and ends off every alignment."""
    inputs = grouped_inputs(form, (3, 0, 42), device, m=16, n=48, k=48, **options)
    position = torch.arange(48, device=device)
    outside = (position < 3) | (position >= 45)
    check_grouped(inputs | {"a": poison(inputs["a"], outside if form == "2Dx2D" else outside[:, None])})


def mixed_on_columns(device):
    """Neither operand makes K a multiple of anything."""
    inputs = mixed_inputs(8, 16, 77, device, **FORMATS[3])
    check_mixed(inputs | {"a": reversed_strides(inputs["a"])})


def gate_of_one_column(device):
    inputs = grouped_inputs("2Dx3D", SIZES, device, n=2, k=16, gated=True)
    check_grouped(inputs | {"b": restride(inputs["b"], (48, 1, 19))})


def gather_from_no_rows(device):
    inputs = grouped_inputs("2Dx3D", SIZES, device, n=16, k=13, layout="row-row", **FUSED)
    check_grouped(surrounded(inputs) | {"a": inputs["a"][:0]})


def listed(device, shapes=((3, 32, 48), (0, 16, 16), (17, 96, 16), (2, 32, 0)), **options):
    check_list(list_inputs(shapes, device, **options))


def in_config(config, call, device):
    plan.forget()
    with mock.patch.object(launch, "choose", lambda *_: config):
        call(device)
    plan.forget()


def split(call):
    return partial(in_config, replace(heuristics.GATED_FEW_ROWS[0], splits=3), call)


CASES = {
    "fp8": partial(scaled, m=70, n=80, **EPILOGUE),
    "fp8-fast-one-scale": partial(scaled, b=E5M2, scale_a="tensor", scale_b="tensor", fast_accum=True),
    "fp8-to-e4m3": partial(scaled, out_dtype=E4M3, out_scale=1 / 448),
    "fp8-to-e5m2": partial(scaled, a=E5M2, out_dtype=E5M2, out_scale=2.0**14),
    "fp8-odd-sizes": partial(scaled, n=35, k=77, **EPILOGUE),
    "fp8-misaligned": partial(scaled, offset=1, **EPILOGUE),
    "fp8-k=0": partial(scaled, k=0, **EPILOGUE),
    "fp8-two-bands-of-rows": partial(in_config, heuristics.FEW_ROWS[0], partial(scaled, m=150, n=72, k=16)),
    "fp8-split": split(partial(scaled, k=400, **EPILOGUE)),
    **{f"fp8-{name}": partial(scaled, k=16, integers=True, activation=name, out_dtype=FP32) for name in ACTIVATIONS},
    "int8-zero-point": partial(scaled, a=INT8, b=INT8, azp="row", bias=FP32, out_dtype=FP32),
    "int8-split": split(partial(scaled, a=INT8, b=INT8, azp="tensor")),
    "blockwise": partial(scaled, n=144, **IN_BLOCKS),
    "blockwise-split": split(partial(scaled, k=272, **IN_BLOCKS)),
    "mm-transposed": partial(plain, layout="column-row", **EPILOGUE),
    "mm-fp16": partial(plain, a=FP16, n=35),
    "dual-batched": partial(dual, k=48, batches=((2,), (), (2,)), layout="row-row-column", biases=(None, BF16)),
    "dual-blockwise": partial(dual, a=E4M3, scales="block"),
    "dual-split": split(partial(dual, a=E4M3, k=272)),
    "merged-fp8": partial(merged, a=E4M3, scales_b=("row", "tensor"), biases=(None, BF16)),
    "merged-several-launches": partial(merged, ns=(8, 3, 8, 8, 8, 16), k=16, majors=("column",) * 5 + ("row",)),
    "merged-split": split(partial(merged, ns=(8, 16))),
    **{f"mixed-format-{i}": partial(mixed, n=24, k=256, **FORMATS[i]) for i in (0, 2, 4, 7, 8, 11)},
    "mixed-4-bits-ends-in-a-chunk": partial(mixed, k=160, **FORMATS[1]),
    "mixed-8-bits-ends-in-a-chunk": partial(mixed, k=96, **FORMATS[9]),
    "mixed-odd-sizes": partial(mixed, n=19, k=77, **FORMATS[3]),
    "mixed-column-major": mixed_on_columns,
    "mixed-split": split(partial(mixed, k=256, **FORMATS[1])),
    **{
        f"mixed-{kind}": partial(check_dense, kind=kind, n=24, k=192)
        for kind in ("mxfp4", "nvfp4", "nf4", "fp8", "tinygemm")
    },
    "mixed-merged": partial(check_fused, kind="int4", form="merged", ns=(24, 8, 72), k=256),
    "mixed-gated": partial(check_fused, kind="nvfp4", form="gated", ns=(24,), k=80),
    "mixed-experts-halves": partial(check_experts, kind="int8", form="up", sizes=SIZES, n=48, k=64),
    "mixed-experts-interleaved": partial(check_experts, kind="mxfp4", form="gpt-oss", sizes=SIZES, n=144, k=96),
    "mixed-experts-weighted": partial(check_experts, kind="int4", form="down", sizes=SIZES, n=24, k=256),
    "grouped-fused": partial(grouped, a=E4M3, **FUSED),
    "grouped-fused-blockwise": partial(grouped, sizes=(0, 5), n=176, k=144, **FUSED, **BLOCKWISE),
    "grouped-gated-row-major": partial(grouped, layout="row-row", gated=True, gather=torch.int32),
    "grouped-interleaved": partial(grouped, n=208, **INTERLEAVED),
    "grouped-interleaved-fp8-odd-sizes": partial(grouped, a=E4M3, n=70, **INTERLEAVED),
    "grouped-interleaved-split": split(
        partial(grouped, form="3Dx3D", sizes=(3, 8), k=208, interleaved=True, **CLAMPED)
    ),
    "grouped-clamped-halves": partial(grouped, **CLAMPED),
    "grouped-gate-of-one-column": gate_of_one_column,
    "grouped-gather-from-no-rows": gather_from_no_rows,
    "grouped-column-major": partial(grouped_beside_nan, form="2Dx3D", layout="column-column"),
    "grouped-fp8-transposed": partial(grouped, a=E4M3, layout="column-row"),
    "grouped-bad-offsets": partial(grouped, sizes=(3, 1, 2, 9, 4), offs=(-5, 9, 4, 2**31 - 1, 12)),
    "grouped-a-falling-offset-far-back": partial(grouped, sizes=(1,) * 18, k=16, offs=(0, 20, *range(15), 22)),
    "grouped-3Dx3D": partial(grouped, form="3Dx3D", sizes=(3, 8), a=E4M3, bias=BF16, gated=True),
    "grouped-3Dx2D": partial(grouped, form="3Dx2D", a=E4M3, activation="gelu"),
    "grouped-2Dx2D": partial(grouped_beside_nan, form="2Dx2D", a=E4M3),
    "grouped-2Dx2D-bad-offsets": partial(grouped, form="2Dx2D", layout="column-row", offs=(19, -1, 99)),
    "list-fused": partial(listed, a=E4M3, bias=BF16, activation="silu", gated=True),
    "list-blockwise": partial(listed, shapes=((3, 176, 144), (2, 32, 0)), gated=True, **BLOCKWISE),
    "list-odd-sizes": partial(listed, shapes=((3, 6, 7), (1, 16, 16))),
    "list-long": partial(listed, shapes=((1, 8, 8),) * 17),
}

# Each is run in every config that can be chosen for it.
EVERY_CONFIG = {
    "fp8": partial(scaled, m=150, n=272, k=656, **EPILOGUE),
    "fp8-fast": partial(scaled, m=150, n=272, k=656, fast_accum=True),
    "int8": partial(scaled, m=150, n=272, k=656, a=INT8, b=INT8),
    "blockwise": partial(scaled, m=150, n=272, k=656, **IN_BLOCKS),
    "mixed": partial(mixed, m=150, n=272, k=384, **FORMATS[1]),
    "experts": partial(grouped, sizes=(150, 0, 3), n=544, k=400, **FUSED),
    "experts-interleaved": partial(grouped, sizes=(150, 0, 3), n=544, k=400, **INTERLEAVED),
    "experts-blockwise": partial(grouped, sizes=(150, 0, 3), n=544, k=400, **FUSED, **BLOCKWISE),
    "weight-gradient": partial(grouped, form="2Dx2D", sizes=(403, 0, 3), m=152, n=272, layout="column-row"),
}
