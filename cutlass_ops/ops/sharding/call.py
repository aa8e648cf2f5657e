"""Runs an op on each rank's shard of its DTensors, moving those that are not where the split needs them."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from cutlass_ops.ops.checks import FP8
from cutlass_ops.ops.library import tensors_in
from cutlass_ops.ops.sharding.experts import run_own_experts
from cutlass_ops.ops.sharding.placing import Split, is_gathered
from cutlass_ops.ops.sharding.rules import EXPERTS, RULES, Arguments

log = logging.getLogger("cutlass_ops")

_ADDED = ("bias", "biases", "residual")


def call_on_shards(_: type, op: Any, types: object, args: Sequence[Any], kwargs: Arguments) -> Any:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    mesh = _mesh_of(given)
    whole = _checked_outputs(op, given)
    rule = RULES[op._opname](given)
    split = Split(rule, given, mesh)

    def local_shard(name: str, tensor: Tensor) -> Tensor:
        letters = rule.large.get(name) or rule.others.get(name, "")
        placements = split.placements(tensor, letters)
        if name in rule.large and isinstance(tensor, DTensor) and is_gathered(tensor.placements, placements):
            _warn_of_gathering(op._opname, name, tensor.placements)
        local = _local(tensor, mesh, placements)
        times = split.times_added(letters) if name in _ADDED else 1
        return local if times == 1 else local.float() / times

    if mesh.get_coordinate() is None:
        results = [torch.empty(0, dtype=like.dtype, device=mesh.device_type) for like in tensors_in(whole)]
    else:
        shards = {name: _map(functools.partial(local_shard, name), argument) for name, argument in given.items()}
        if EXPERTS in split.axes:
            by_expert = split.placements(given["offs"], EXPERTS)
            results = [run_own_experts(op, shards, lambda vector: _local(vector, mesh, by_expert))]
        else:
            results = tensors_in(op(**shards))

    outputs = []
    for index, (result, like) in enumerate(zip(results, tensors_in(whole), strict=True)):
        placements = split.output_placements(like, rule.outputs[min(index, len(rule.outputs) - 1)])
        outputs.append(DTensor.from_local(result, mesh, placements, shape=like.shape, stride=like.stride()))
    return outputs[0] if isinstance(whole, Tensor) else type(whole)(outputs)


def refuse_gradient(_: type, op: Any, types: object, args: Sequence[Any], kwargs: Arguments) -> DTensor:
    """Runs `_refuse_gradient` on the local shard. That raises, but must give a result while it is traced."""
    grad, *rest = args
    return DTensor.from_local(op(grad.to_local(), *rest, **kwargs), grad.device_mesh)


def _mesh_of(given: Arguments) -> DeviceMesh:
    named = [(name, tensor) for name, argument in given.items() for tensor in tensors_in(argument)]
    first, mesh = next((name, tensor.device_mesh) for name, tensor in named if isinstance(tensor, DTensor))
    for name, tensor in named:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ValueError(f"{name} is on {tensor.device_mesh}; it must be on {mesh}, with {first}")
        elif tensor.numel() != 1 and not DTensor._op_dispatcher._allow_implicit_replication:
            raise TypeError(f"{name} is a plain tensor; it must be a DTensor, as {first} is, or one value")
    return mesh


def _checked_outputs(op: Any, given: Arguments) -> Any:
    """Runs the unsharded call on the meta device, since the shards of invalid arguments could pass for valid."""
    with _disable_current_modes():
        return op(**tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), given))


def _map(function: Callable[[Tensor], Tensor], argument: Any) -> Any:
    if isinstance(argument, list):
        return [_map(function, entry) for entry in argument]
    return function(argument) if isinstance(argument, Tensor) else argument


def _local(tensor: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Tensor:
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.placements == placements:
        return tensor.to_local()
    local = tensor.to_local().detach()  # torch 2.11 cannot move a parameter from below autograd.
    if tensor.dtype in FP8 and not any(placement.is_partial() for placement in tensor.placements):
        local = local.view(torch.uint8)  # gloo does not move FP8, nor does NCCL on older cards.
    elif tensor.dtype == torch.int16:
        local = local.int()  # Neither of them moves int16.
    source = DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    moved = source.redistribute(mesh, placements).to_local()
    return moved.view(tensor.dtype) if tensor.dtype in FP8 else moved.to(tensor.dtype)


@functools.cache
def _warn_of_gathering(op: str, name: str, placements: tuple[Placement, ...]) -> None:
    log.warning(
        "cutlass_ops.%s moves %s between the ranks at each call: with these sizes and options it cannot work on %s.",
        op, name, list(placements),
    )  # fmt: skip
