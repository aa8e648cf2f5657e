"""Small calls of every op, in each of its forms."""

import functools

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._pytree import tree_leaves

import cutlass_ops
from tests import layer, mixed
from tests.grouped import FUSED, grouped_inputs, list_inputs
from tests.helpers import BF16, E4M3, attention_inputs, scaled_mm_inputs
from tests.prefill import prefill_inputs

FP32, INT8 = torch.float32, torch.int8
R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
SIZES = (3, 0, 5, 2)
SHAPES = [(3, 256, 256), (1, 512, 512)]
HEADS = dict(lengths=[9, 20, 1], capacity=32, head_size=16, queries=2)
PAGED = dict(page_size=8, return_lse=True)


def on_cpu(make):
    return lambda *args, **options: functools.partial(make, *args, "cpu", **options)


mm, scaled, dual, merged = map(on_cpu, (layer.mm_inputs, scaled_mm_inputs, layer.dual_inputs, layer.merged_inputs))
rows, normed, listed = map(on_cpu, (layer.quantize_inputs, layer.rms_norm_inputs, list_inputs))
decode, prefill = on_cpu(attention_inputs), on_cpu(prefill_inputs)
IN_BLOCKS = dict(scale_a="block", scale_b="block")


def grouped(form, **options):
    return functools.partial(grouped_inputs, form, SIZES, "cpu", **dict(m=6, n=12, k=16) | options)


def two_rows_with_one_weight_scale():
    """The weight's scale has the dimensions of a blockwise one, and half of the rows' scales is one value."""
    inputs = grouped_inputs("2Dx3D", (1, 1), "cpu", n=12, k=16, a=E4M3)
    rows = {"a": inputs["a"][:2], "scale_a": torch.tensor([0.5, 3.0])}
    return inputs | rows | {"scale_b": torch.full((1, 1, 1), 0.01)}


def packed(n, k, **options):
    return lambda: mixed.op_arguments(mixed.mixed_inputs(3, n, k, "cpu", bias=BF16, **options))


# Each has its inputs, and the placement of the result for some that it must take as they are: (name, dim, result).
CALLS = {
    "mm": (mm(5, 7, 9, bias=BF16, residual=BF16), [("a", 0, S0), ("b", 1, S1), ("b", 0, P)]),
    "mm-activation": (mm(5, 7, 9, bias=BF16, activation="silu"), [("b", 1, S1)]),
    "mm-wide": (mm(3, 8, 4, bias=BF16), [("bias", 0, S1)]),
    "mm-one-row": (mm(1, 2, 2, bias=BF16), [("b", 1, S1), ("b", 0, P)]),
    "scaled_mm": (scaled(5, 7, 32, bias=BF16, residual=BF16, out_scale=0.5), [("b", 1, S1), ("b", 0, P)]),
    "scaled_mm-activation": (scaled(4, 4, 32, scale_a="tensor", activation="gelu"), [("b", 1, S1)]),
    "scaled_mm-to-fp8": (scaled(4, 6, 32, out_dtype=E4M3, out_scale=0.002), [("a", 0, S0)]),
    "scaled_mm-zero-point": (scaled(4, 6, 32, a=INT8, b=INT8, azp="row"), [("b", 1, S1)]),
    "scaled_mm-blocks": (scaled(3, 256, 256, **IN_BLOCKS), [("b", 1, S1), ("b", 0, P)]),
    "scaled_mm-odd-blocks": (scaled(3, 384, 200, **IN_BLOCKS), [("a", 0, S0)]),
    "dual_mm": (dual(5, 6, 16, a=E4M3), [("a", 0, S0), ("b0", 1, S1)]),
    "dual_mm-bf16": (dual(5, 6, 16), [("a", 0, S0), ("b0", 1, S1)]),
    "dual_mm-batched": (dual(4, 6, 16, batches=((2, 1), (3,), ()), widths=(6, 1)), [("a", 0, S0), ("b0", 0, S1)]),
    "dual_mm-blocks": (dual(3, 256, 256, a=E4M3, scales="block"), [("b1", 1, S1)]),
    "dual_mm-odd-blocks": (dual(3, 200, 128, a=E4M3, scales="block"), []),
    "merged_mm": (merged(5, (4, 2, 6), 16, a=E4M3, biases=(None, BF16)), [("a", 0, S0), ("bs", 0, P)]),
    "mixed_mm-int4": (packed(32, 256, group=64, zeros=torch.int16), [("data", 0, S1), ("data", 1, P)]),
    "mixed_mm-int4-padded": (packed(24, 192, group=32), [("a", 0, S0)]),
    "mixed_mm-int8": (packed(7, 9, bits=8, group=None, zeros=BF16), [("data", 0, S1), ("data", 1, P)]),
    "mixed_mm-int8-odd-groups": (packed(6, 96, bits=8, group=32), [("data", 0, S1)]),
    "mixed_mm-activation": (packed(32, 256, activation="relu"), [("data", 0, S1)]),
    "grouped_mm": (grouped("2Dx3D", a=E4M3, bias=BF16), [("b", 0, P), ("b", 1, P), ("b", 2, S1)]),
    "grouped_mm-bf16": (grouped("2Dx3D", bias=BF16, activation="silu"), [("b", 0, P), ("b", 2, S1)]),
    "grouped_mm-fused": (grouped("2Dx3D", **FUSED), [("b", 0, P)]),
    "grouped_mm-interleaved": (grouped("2Dx3D", **FUSED, interleaved=True), [("b", 2, S1)]),
    "grouped_mm-odd-pairs": (grouped("2Dx3D", n=6, **FUSED, interleaved=True), []),
    "grouped_mm-blocks": (grouped("2Dx3D", n=256, k=256, a=E4M3, blockwise=True), [("b", 0, P), ("b", 2, S1)]),
    "grouped_mm-one-scale": (two_rows_with_one_weight_scale, [("b", 1, P)]),
    "grouped_mm-3Dx3D": (grouped("3Dx3D", a=E4M3, bias=BF16), [("b", 0, S0), ("a", 1, S1), ("b", 1, P)]),
    "grouped_mm-3Dx2D": (grouped("3Dx2D", a=E4M3), [("a", 1, S0), ("a", 2, P)]),
    "grouped_mm-2Dx2D": (grouped("2Dx2D"), [("a", 0, S1), ("b", 1, S2)]),
    "grouped_mm-2Dx2D-flat-scales": (grouped("2Dx2D", a=E4M3), []),
    "grouped_mm-list": (listed([(3, 5, 16), (2, 1, 32)], a=E4M3, bias=BF16), [("b", 0, P)]),
    "grouped_mm-list-gated": (listed([(3, 8, 1), (2, 4, 6)], gated=True), []),
    "grouped_mm-list-blocks": (listed(SHAPES, a=E4M3, blockwise=True), [("b", 1, S1), ("b", 0, P)]),
    "quantize": (rows((3, 2, 256)), [("x", 0, S0), ("x", 1, S1)]),
    "quantize-tensor": (rows((4, 16), granularity="tensor"), []),
    "quantize-blocks": (rows((3, 256), granularity="block"), [("x", 1, S1)]),
    "quantize-odd-blocks": (rows((3, 384), granularity="block"), []),
    "quantize-norm": (rows((3, 256), granularity="block", norm_weight=BF16), [("x", 0, S0)]),
    "rms_norm": (normed((3, 2, 16)), [("x", 1, S1)]),
    "decode_attention": (decode(**HEADS, mask=torch.bool, sinks=FP32), [("k", 0, S0), ("k", 1, S1)]),
    "decode_attention-paged": (decode(**HEADS, **PAGED, cache=E4M3, k_scale="head"), [("k", 1, S1), ("q", 0, S0)]),
    "decode_attention-one-kv-head": (decode(**HEADS, kv_heads=1), [("q", 1, S1)]),
    "decode_attention-odd-kv-heads": (decode(**HEADS, heads=6, kv_heads=3), []),
    "attention-plain": (prefill(queries=5, capacity=5, head_size=16, causal=True), [("k", 1, S1), ("q", 0, S0)]),
    "attention": (prefill(**HEADS, bias=BF16, causal=True, return_lse=True), [("k", 1, S1), ("q", 0, S0)]),
}


def op_of(call):
    name = call.partition("-")[0]
    return torch.ops.cutlass_ops.mixed_mm if name == "mixed_mm" else getattr(cutlass_ops, name)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
