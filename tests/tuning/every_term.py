"""A call for each epilogue term, form and format. `samples/v1-every-term.json` has a result for each, in format 1."""

import torch

import cutlass_ops
from tests import grouped, layer, mixed
from tests.helpers import BF16, E4M3, FP16, FP32, scaled_mm_inputs

INT8, SIZES = torch.int8, (40, 256, 512, "cpu")


def _mixed_mm(**options):
    inputs = mixed.mixed_inputs(*SIZES, **options)
    cutlass_ops.mixed_mm(inputs["a"], mixed.packed(inputs), bias=inputs.get("bias"))


def _grouped_mm(form, **options):
    cutlass_ops.grouped_mm(**grouped.grouped_inputs(form, [48, 80], "cpu", n=256, k=256, **options))


CALLS = [
    lambda: cutlass_ops.scaled_mm(**scaled_mm_inputs(*SIZES, bias=FP32, activation="gelu", residual=BF16, out_scale=2)),
    lambda: cutlass_ops.scaled_mm(**scaled_mm_inputs(*SIZES, a=INT8, b=INT8, azp="row")),
    lambda: cutlass_ops.scaled_mm(**scaled_mm_inputs(*SIZES, scale_a="block", scale_b="block")),
    lambda: cutlass_ops.dual_mm(**layer.dual_inputs(*SIZES, a=E4M3)),
    lambda: cutlass_ops.dual_mm(**layer.dual_inputs(*SIZES, batches=((3,), (3,), (3,)), activation=None)),
    lambda: cutlass_ops.merged_mm(**layer.merged_inputs(40, (64, 32), 512, "cpu", biases=(FP16, None))),
    lambda: _mixed_mm(bits=4, group=128, zeros=torch.int16, bias=BF16),
    lambda: _mixed_mm(bits=8),
    lambda: _grouped_mm("2Dx3D", a=E4M3, **grouped.FUSED),
    lambda: _grouped_mm("2Dx3D", **grouped.INTERLEAVED),
    lambda: _grouped_mm("2Dx3D", **grouped.BLOCKWISE),
    lambda: _grouped_mm("3Dx3D", **grouped.BLOCKWISE),
    lambda: _grouped_mm("2Dx2D"),
    lambda: cutlass_ops.grouped_mm(**grouped.list_inputs([(70, 64, 128), (9, 256, 256)], "cpu", a=E4M3, bias=BF16)),
]
