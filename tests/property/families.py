"""One small call of each kind of kernel, with sizes that end inside a tile and indices that are out of range."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import cutlass_ops
from cutlass_ops.kernels.runtime.table import FUSED_OPS
from cutlass_ops.ops import operator
from tests import fused, packed
from tests.card import RUNS_HOPPER_KERNELS
from tests.grouped import INTERLEAVED, grouped_inputs, list_inputs
from tests.helpers import BF16, E4M3, INT8, attention_inputs, scaled_mm_inputs
from tests.latent import latent_inputs
from tests.layer import dual_inputs, merged_inputs, mm_inputs, quantize_inputs, rms_norm_inputs
from tests.mixed import mixed_inputs, public_arguments
from tests.prefill import prefill_inputs

_BLOCKS = dict(scale_a="block", scale_b="block")


def _with_column_major_scales(device):
    inputs = scaled_mm_inputs(132, 200, 272, device, **_BLOCKS)
    return inputs | {"scale_a": inputs["scale_a"].T.contiguous().T}


def _packed(m, device):
    return public_arguments(mixed_inputs(m, 200, 192, device, group=64, zeros=torch.int8))


def _encoded(kind, m, device):
    return dict(a=packed.normal((m, 192), BF16, device, 0), weight=packed.make_weight(kind, 192, 200, device).packed)


def _packed_experts(kind, form, device):
    inputs, _ = packed.experts_inputs(device, kind, form, sizes=(1, 0, 9))
    inputs["gather"][::3] += 10**6
    inputs["offs"][1:3] = torch.tensor([10**6, -5])
    return inputs


def _gathered(sizes, device):
    inputs = grouped_inputs("2Dx3D", sizes, device, a=E4M3, gather=torch.int64, row_weight=BF16, bias=BF16)
    inputs["gather"][::3] += 10**6
    inputs["offs"][1:3] = torch.tensor([10**6, -5])
    return inputs


def _paged(make, device, **options):
    inputs = make(device, lengths=[1, 300, 177], capacity=300, page_size=4, head_size=72, return_lse=True, **options)
    inputs["seqlens"][:2] = torch.tensor([-4, 10**6])
    inputs["page_table"][:, ::3] = torch.tensor([[-1], [10**6], [2**31 - 1]])
    return inputs


# Each name begins with the op's, and each value makes its inputs on a device.
FAMILIES = {
    "scaled_mm-split-k": partial(scaled_mm_inputs, 3, 72, 1552, bias=BF16, residual=BF16),
    "scaled_mm-few-rows": partial(scaled_mm_inputs, 33, 4100, 272, bias=BF16, residual=BF16),
    "scaled_mm-many-rows-split-k": partial(scaled_mm_inputs, 129, 520, 2064, bias=BF16, residual=BF16),
    "scaled_mm-ping-pong": partial(scaled_mm_inputs, 1000, 4104, 144, bias=BF16, residual=BF16, fast_accum=True),
    "scaled_mm-shared-tail": partial(scaled_mm_inputs, 300, 3000, 8208, bias=BF16, residual=BF16, integers=True),
    "scaled_mm-unaligned": partial(scaled_mm_inputs, 131, 67, 40, bias=BF16, residual=BF16),
    "scaled_mm-blockwise-few-rows": partial(scaled_mm_inputs, 3, 200, 272, **_BLOCKS),
    "scaled_mm-blockwise": partial(scaled_mm_inputs, 131, 200, 272, **_BLOCKS),
    "scaled_mm-blockwise-in-bulk": _with_column_major_scales,
    "scaled_mm-int8": partial(scaled_mm_inputs, 3, 72, 272, a=INT8, b=INT8, azp="row"),
    "mm-transposed": partial(mm_inputs, 136, 72, 200, layout="column-row", activation="gelu"),
    "dual_mm": partial(dual_inputs, 33, 72, 136, widths=(72, 1)),
    "merged_mm-few-rows": partial(merged_inputs, 3, (72, 8, 200), 136, biases=(BF16, None)),
    "merged_mm": partial(merged_inputs, 131, (72, 8, 200), 136, biases=(BF16, None)),
    "mixed_mm-few-rows": partial(_packed, 3),
    "mixed_mm": partial(_packed, 131),
    "grouped_mm-gather-few-rows": partial(_gathered, [1, 0, 9]),
    "grouped_mm-gather": partial(_gathered, [1, 130, 0, 165]),
    "grouped_mm-interleaved": partial(grouped_inputs, "2Dx3D", [1, 0, 9], **INTERLEAVED),
    "grouped_mm-level": partial(grouped_inputs, "2Dx3D", [1, 0, 197] * 22, n=1000, k=528),
    "grouped_mm-ragged-k": partial(grouped_inputs, "2Dx2D", [1, 130, 0, 65]),
    "grouped_mm-list": partial(list_inputs, [(1, 8, 8), (130, 72, 200), (0, 8, 8), (165, 264, 24)]),
    "quantize-norm-block": partial(quantize_inputs, (3, 1000), norm_weight=BF16, granularity="block"),
    "quantize-tensor": partial(quantize_inputs, (3, 77), granularity="tensor"),
    "rms_norm-long-rows": partial(rms_norm_inputs, (3, 33000)),
    "decode_attention-paged": partial(_paged, attention_inputs, cache=E4M3, queries=3, sinks=BF16),
    "decode_attention-mask": partial(attention_inputs, capacity=336, mask=torch.bool),
    "decode_attention-unaligned-mask": partial(attention_inputs, capacity=333, mask=torch.bool),
    "decode_attention-splits": partial(attention_inputs, capacity=333, num_splits=5),
    "latent_attention": partial(latent_inputs, heads=20, lengths=[300, 17], page_size=16, weight="plain"),
    "attention-paged-dropout": partial(_paged, prefill_inputs, causal=True, dropout_p=0.1),
    "attention-split-keys": partial(prefill_inputs, heads=6, queries=19, capacity=1500, causal=True),
    "attention-mask": partial(prefill_inputs, heads=40, capacity=336, bias=torch.bool),
    "attention-unaligned-mask": partial(prefill_inputs, capacity=333, bias=torch.bool),
    "fused_mm-split-k": partial(fused.mm_inputs, m=3, k=1552, post=True, quantized=E4M3, granularity="block"),
    "fused_mm-merged": partial(fused.mm_inputs, m=2, k=80, ns=(9000, 72), bias=True),
    "fused_decode_attention": partial(fused.attention_inputs, lengths=(700, 1), slots=700, norm=BF16, masked="planned"),
    "route_tokens": partial(fused.route_inputs, tokens=19, experts=60),
    "fused_grouped_mm": partial(fused.experts_inputs, tokens=5, lost=3),
    "fused_grouped_mm-one-token": partial(fused.experts_inputs, choices=6, lost=1, bias=True),
    "fused_decode_attention-fp8": partial(fused.attention_inputs, lengths=(700, 1), slots=700, cached=E4M3),
    "mixed_mm-mxfp4": partial(_encoded, "mxfp4", 3),
    "mixed_mm-nvfp4": partial(_encoded, "nvfp4", 131),
    "mixed_mm-nf4": partial(_encoded, "nf4", 3),
    "grouped_mm-mxfp4": partial(_packed_experts, "mxfp4", "gpt-oss"),
    "grouped_mm-int4": partial(_packed_experts, "int4", "up"),
}


def call_of(family, device):
    """A function that makes the call on inputs of its own, and returns a tuple of the results."""
    op, inputs = family.partition("-")[0], FAMILIES[family](device)
    function = getattr(torch.ops.cutlass_ops if "seed" in inputs or op in FUSED_OPS else cutlass_ops, op)
    return lambda: tuple(tree_leaves(function(**inputs)))


ON_THIS_CARD = [family for family in FAMILIES if RUNS_HOPPER_KERNELS or family.partition("-")[0] not in FUSED_OPS]
STREAMED = [family for family in ON_THIS_CARD if "mm" in family and not family.startswith("grouped")]


def with_streamed_weights(call):
    """Returns the result of a matmul's call, and that of the same call as a compiled graph makes it after its fence."""
    seen = []
    with operator.observing(lambda name, arguments, outs: seen.append((name, vars(arguments)))):
        usual, *others = call()
    ((name, arguments),) = seen
    out = torch.empty_like(usual)
    usual.cpu()  # This waits, so the weights are whole.
    operator.OPERATORS[name].run_into(out, others, overlap="stream", **arguments)
    return usual, out
