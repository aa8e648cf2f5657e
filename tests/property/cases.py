"""Draws the cases of a variant, and runs one.

Inputs, guard bytes and oracles stay on the CPU, so that nothing but the op differs between a CPU and a GPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_ops
from cutlass_ops.ops.attend.dropout import draw_seed
from cutlass_ops.ops.operator import OPERATORS
from tests import grouped, helpers, layer, mixed, prefill
from tests.helpers import case_name, same_bits
from tests.packing.test_checkpoints import awq_tensors, gptq_tensors
from tests.property import draws, variants

# With one of these broadcast, the inputs are still valid, and the kernel is the same.
_MAY_BE_BROADCAST = ("a", "b", "b0", "b1", "q", "x", "scale_a", "scale_b", "scale_b1", "bias0", "residual", "sinks")
_NONE_COUNTS = ("activation", "biases", "group")  # The default of these is not None.
_CALLS = 2  # The second finds the plan of the first.


def _mixed_mm(a, q, scales, bits, zeros=None, bias=None, activation=None):
    """Through a checkpoint's format where one can hold the weight, and through the layer where that can run it."""
    given = dict(q=q, scales=scales, zeros=zeros, bits=bits)
    is_checkpoint = q.dtype == torch.uint8 and zeros is not None and zeros.dtype == mixed.INT16
    if is_checkpoint and not (q.shape[0] | q.shape[1]) % 8 and zeros.max() < 2**bits:
        is_awq = bits == 4 and len(a) % 2
        weight = cutlass_ops.from_awq(**awq_tensors(given)) if is_awq else cutlass_ops.from_gptq(**gptq_tensors(given))
    else:
        weight = cutlass_ops.pack_weight(**given)
    if activation is None:
        return cutlass_ops.MixedLinear.from_packed(weight, bias)(a)
    return cutlass_ops.mixed_mm(a, weight, bias=bias, activation=activation)


def _attention(seed=None, **inputs):
    _reseed(inputs["q"].device)
    return cutlass_ops.attention(**inputs)


def _reseed(device):
    (torch.default_generator if device.type == "cpu" else torch.cuda).manual_seed(draws.SEED)


@dataclass
class Op:
    make: Callable
    check: Callable  # runs `run_into` into guarded outputs, and judges them
    public: Callable


OPS = {
    "scaled_mm": Op(helpers.scaled_mm_inputs, helpers.check_scaled_mm, cutlass_ops.scaled_mm),
    "mm": Op(layer.mm_inputs, layer.check_mm, cutlass_ops.mm),
    "dual_mm": Op(layer.dual_inputs, layer.check_dual, cutlass_ops.dual_mm),
    "merged_mm": Op(layer.merged_inputs, layer.check_merged, cutlass_ops.merged_mm),
    "mixed_mm": Op(mixed.mixed_inputs, mixed.check_mixed, _mixed_mm),
    "grouped_mm": Op(grouped.grouped_inputs, grouped.check_grouped, cutlass_ops.grouped_mm),
    "grouped_mm_list": Op(grouped.list_inputs, grouped.check_list, cutlass_ops.grouped_mm),
    "quantize": Op(layer.quantize_inputs, layer.check_quantize, cutlass_ops.quantize),
    "rms_norm": Op(layer.rms_norm_inputs, layer.check_rms_norm, cutlass_ops.rms_norm),
    "decode_attention": Op(helpers.attention_inputs, helpers.check_attention, cutlass_ops.decode_attention),
    "attention": Op(prefill.prefill_inputs, prefill.check_prefill, _attention),
}
VARIANTS = {
    f"{draw.__name__}-{index}": draw(draws.Dealer(draw.__name__, index))
    for draw, count in variants.COUNTS.items()
    for index in range(count)
}


def cases_of(variant, total=draws.CASES):
    share = VARIANTS[variant].share / sum(each.share for each in VARIANTS.values())
    return [Case(variant, index) for index in range(int(total * share) + 1)]


class Case:
    def __init__(self, variant, index):
        self.variant, self.index, self.op = variant, index, variant.partition("-")[0]
        rng = draws.stream(variant, index)
        drawn = VARIANTS[variant].options | VARIANTS[variant].draw(rng) | dict(seed=rng.randrange(2**20))
        self.arguments = {name: value for name, value in drawn.items() if value is not None or name in _NONE_COUNTS}

    @functools.cached_property
    def inputs(self):
        rng, layouts = draws.stream(self.variant, self.index, "layouts"), VARIANTS[self.variant].layouts
        inputs = OPS[self.op].make(device="cpu", **self.arguments)
        for name, value in inputs.items():
            inputs[name] = tree_map_only(torch.Tensor, functools.partial(layouts.get(name, draws.anyhow), rng), value)
        if torch.is_tensor(inputs.get(name := rng.choice(_MAY_BE_BROADCAST))):
            inputs[name] = draws.broadcast(rng, inputs[name])
        return inputs

    def __str__(self):
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        layouts = "".join(
            f"\n    {name}: {case_name(x)}, strides {x.stride()}, offset {x.storage_offset()}"
            for name, value in vars(self).get("inputs", {}).items()
            for x in tree_leaves(value)
            if torch.is_tensor(x)
        )
        return (
            f"CUTLASS_OPS_PROPERTY_SEED={draws.SEED}: Case({self.variant!r}, {self.index})\n"
            f"  {OPS[self.op].make.__name__}({arguments}){layouts}"
        )

    def check(self, device, calls=_CALLS):
        """The result is right, nothing around it is written, and each call of the public function has its bits."""
        op, inputs = OPS[self.op], self.inputs
        if "seed" in inputs:
            _reseed(torch.device(device))
            inputs["seed"] = draw_seed(torch.device(device)).cpu()
        checked = op.check(inputs, run=functools.partial(_run_on, device, OPERATORS[self.op].run_into))
        wanted = tuple(x for x in tree_leaves(checked) if x is not None)
        there = _moved(inputs, device)
        for call, result in enumerate([op.public(**there) for _ in range(calls)]):
            assert same_bits(tuple(x.cpu() for x in tree_leaves(result)), wanted), f"call {call} has other bits"


def _moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: draws.moved(x, device), tree)


def _run_on(device, run_into, *args, **kwargs):
    """Whatever is written in the outputs' memory comes back, inside them or not."""
    moved_args, moved_kwargs = _moved((args, kwargs), device)
    run_into(*moved_args, **moved_kwargs)
    for here, there in zip(tree_leaves(args), tree_leaves(moved_args), strict=True):
        draws.storage_of(here).copy_(draws.storage_of(there))
