"""Cuts a norm off the end of a traced graph, so that the next graph can begin with it and fuse it with what follows."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from cutlass_ops.lowering.nodes import aten, is_call, is_contiguous, is_pointwise, is_tensor, same_shape, value


@dataclass(frozen=True)
class Tail:
    """A function from what its graph now returns to what it returned before. Equal tails have the same code."""

    code: str
    module: fx.GraphModule = field(compare=False)

    def __call__(self, *tensors: Tensor) -> Tensor:
        return self.module(*tensors)


def cut_tail(graph: fx.Graph) -> Tail | None:
    """Changes a graph with one result, if its last elementwise steps include a mean, to return their inputs."""
    output = graph.output_node()
    (result,), taken = output.all_input_nodes, {output}
    for node in reversed(graph.nodes):
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            break
        is_step = is_pointwise(node) or is_call(node, aten._to_copy.default, aten.mean.dim)
        if is_step and node.users and taken.issuperset(node.users) and all(map(is_tensor, node.all_input_nodes)):
            taken.add(node)
    steps = sorted(taken - {output})
    inputs = list(dict.fromkeys(x for step in steps for x in step.all_input_nodes if x not in taken))
    if not any(is_call(step, aten.mean.dim) for step in steps) or not all(_can_be_passed(x, result) for x in inputs):
        return None

    own = fx.Graph()
    copies = {node: own.placeholder(f"input_{place}") for place, node in enumerate(inputs)}
    for step in steps:
        args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
        copies[step] = own.call_function(step.target, args, kwargs)  # type: ignore[arg-type]
    own.output(copies[result])
    output.args = (inputs,)
    for step in reversed(steps):
        graph.erase_node(step)
    module = fx.GraphModule(torch.nn.Module(), own)
    return Tail(module.code, module)


def _can_be_passed(node: fx.Node, result: fx.Node) -> bool:
    shape = value(node).shape
    is_plain = same_shape(shape, value(result).shape) or same_shape(shape, value(result).shape[-1:])
    return is_plain and is_contiguous(value(node)) and node.op != "get_attr"
