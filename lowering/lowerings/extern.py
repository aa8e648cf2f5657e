"""What the lowerings share: their registration, operands in the fast layout, and the call in the wrapper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.lowering import empty_strided, fallback_handler, register_lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering import patches, routing
from cutlass_ops.lowering.nodes import name_arguments
from cutlass_ops.ops.operator import Operator

# Keys of a node's meta, set by the pass.
PLANNED = "cutlass_ops_planned"
OUTPUT_ORDER = "cutlass_ops_output_order"  # the output's dimensions from the outermost, if not contiguous


@dataclass(frozen=True)
class Lowering:
    operator: Operator
    lower: Callable[[dict[str, Any]], Any]  # from the op's arguments by name to its results, in Inductor's IR
    # From the same as fake tensors to the arguments of the kernel module's `describe`.
    problem: Callable[[dict[str, Any]], dict[str, object]]

    @property
    def op(self) -> torch._ops.OpOverload:
        return self.operator.overload

    @property
    def name(self) -> str:
        return self.operator.name

    def register(self) -> None:
        # Code from the graph cache is not lowered again, so the name must exist before any is loaded.
        setattr(extern_kernels, f"cutlass_ops_{self.name}", self.operator.run_into)
        call_op = fallback_handler(self.op, add_to_fallback_set=False)

        @register_lowering(self.op, type_promotion_kind=None)
        def lower(*args: Any, **kwargs: Any) -> Any:
            # Without our pass, the cache key says nothing of us: another process, with other code or none of
            # these names, may load this wrapper. It gets a plain call of the op.
            if not V.graph.current_node.meta.get(PLANNED):
                return call_op(*args, **kwargs)
            patches.apply("read_back")
            if config.triton.enable_pdl and torch.cuda.get_device_capability()[0] >= 9:
                patches.apply("dependent_launch")
            return self.lower(name_arguments(self.op, args, kwargs))


class _KernelCall(ir.ExternKernelOut):
    """Passes every argument by keyword. The base class has no place for a list, or a tensor that may be None."""

    def __init__(
        self, name: str, layout: ir.Layout, arguments: dict[str, Any], written: Sequence[str], weights: Sequence[str]
    ) -> None:
        realized = {key: list(map(self.realize_input, _tensors_in(argument))) for key, argument in arguments.items()}
        super().__init__(
            layout,
            [tensor for tensors in realized.values() for tensor in tensors],
            kwargs={key: argument for key, argument in arguments.items() if not realized[key]},
            python_kernel_name=f"extern_kernels.cutlass_ops_{name}",
        )
        self.templates = [f"{key}={_template(argument)}" for key, argument in arguments.items() if realized[key]]
        for tensor in (tensor for key in written for tensor in realized.get(key, ())):
            self.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=layout.device), tensor, self))

        self.weights = [tensor for key in weights for tensor in realized.get(key, ())]
        node: Any = V.graph.current_node
        source = name_arguments(node.target, node.args, node.kwargs).get("offs")
        self.offsets = [(source, x) for x in realized.get("offs", ())]  # A buffer may change, but a node has one value.

    def codegen(self, wrapper: Any) -> None:
        """The first matmul whose weights the graph never writes is its fence, and the later ones stream theirs.

        The grouped matmuls that share offsets have a fence of their own.
        """
        if self.weights and all(map(_is_never_written, self.weights)):
            key = V.graph, *((node, tensor.get_name()) for node, tensor in self.offsets)
            first = vars(wrapper).setdefault("cutlass_ops_fences", {}).setdefault(key, self)
            self.kwargs["overlap"] = "stream" if first is not self else "fence_offsets" if self.offsets else "fence"
        super().codegen(wrapper)

    def codegen_args(self) -> list[str]:
        codes = iter(super().codegen_args())
        return [template.format(*islice(codes, template.count("{}"))) for template in self.templates]


def _is_never_written(tensor: Any) -> bool:
    name, graph = tensor.get_name(), V.graph
    is_given = name in graph.graph_inputs or name in graph.constants
    return is_given and name not in graph.mutated_buffers and name not in graph.mutated_inputs


def _can_be_a_fence(out: ir.Layout) -> bool:
    """Returns whether the call is sure to launch a kernel, on the graph's own stream."""
    is_launched = all(V.graph.sizevars.statically_known_gt(size, 0) for size in out.size)
    has_stream = "stream" in V.graph.current_node.meta.get("custom", ())
    return is_launched and not has_stream and routing.overlaps("streaming", out.device)


def _tensors_in(argument: Any) -> list[Any]:
    return [x for x in (argument if isinstance(argument, (list, tuple)) else [argument]) if isinstance(x, ir.IRNode)]


def _template(argument: Any) -> str:
    """Returns the argument's source, with a blank for each tensor."""
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(map(_template, argument))}]"
    return "{}" if isinstance(argument, ir.IRNode) else repr(argument)


def call_kernel(
    operator: Operator, arguments: dict[str, Any], layouts: Sequence[ir.Layout] = (), weights: Sequence[str] = ()
) -> Any:
    """Returns the buffer, or the buffers, that the op's `run_into` fills. By default they are dense.

    Inductor plans them all, and orders the call after the earlier readers of any argument that it writes to.
    `weights` names the arguments that a matmul can stream.
    """
    patches.apply("peak_memory")
    first, *others = layouts or result_layouts()
    more = [empty_strided(each.size, each.stride, dtype=each.dtype, device=each.device) for each in others]
    given = {name: x for name, x in arguments.items() if x is not operator.defaults[name]}
    given |= {"more_outs": more} if more else {}
    weights = weights if weights and _can_be_a_fence(first) else ()
    out = ir.TensorBox.create(_KernelCall(operator.name, first, given, ("more_outs", *operator.mutated), weights))
    return (out, *more) if more else out


def result_layouts() -> list[ir.Layout]:
    """Returns the layouts of what the op's fake gave: contiguous, unless the pass reordered the first."""
    node, layouts = V.graph.current_node, list[ir.Layout]()
    for result in tree_leaves(node.meta["val"]):
        sizes = convert_shape_to_inductor(result.shape)
        order = range(len(sizes)) if layouts else node.meta.get(OUTPUT_ORDER, range(len(sizes)))
        layouts.append(
            ir.FixedLayout(result.device, result.dtype, sizes, ir.FlexibleLayout.fill_ordered(sizes, order[::-1]))
        )
    return layouts


def with_innermost(tensor: Any, dim: int) -> Any:
    """Returns the operand with stride 1 along `dim`. One that already lies so, such as a weight, is not copied."""
    tensor = ir.ExternKernel.realize_input(tensor)
    is_equal = V.graph.sizevars.statically_known_equals
    is_decided = not isinstance(tensor.get_layout(), ir.FlexibleLayout)
    if not is_decided or not (is_equal(tensor.get_stride()[dim], 1) or is_equal(tensor.get_size()[dim], 1)):
        tensor = require_order(tensor, [*(other for other in range(len(tensor.get_size())) if other != dim), dim])
    sizes = tensor.get_size()
    if dim == 1 and len(sizes) == 2 and is_equal(sizes[0], 1) and not is_equal(tensor.get_stride()[0], sizes[1]):
        # Inductor gives a single row any stride, often 0, and a launcher copies rows that seem to overlap.
        storage, layout = ir.as_storage_and_layout(tensor)
        row = ir.FixedLayout(layout.device, layout.dtype, sizes, [sizes[1], 1], layout.offset)
        return ir.ReinterpretView(data=storage, layout=row)
    return tensor


def in_fast_layout(operand: Any, k_dim: int) -> Any:
    """Returns a matmul's operand with stride 1 along K, its dimension -1 or -2. One of 16 bits may stay transposed."""
    operand = ir.ExternKernel.realize_input(operand)
    is_decided = not isinstance(operand.get_layout(), ir.FlexibleLayout)
    is_transposed = is_decided and V.graph.sizevars.statically_known_equals(operand.get_stride()[-3 - k_dim], 1)
    is_single_line = V.graph.sizevars.statically_known_equals(operand.get_size()[-3 - k_dim], 1)
    if is_transposed and not is_single_line and operand.get_dtype().itemsize == 2:
        return operand
    return with_innermost(operand, len(operand.get_size()) + k_dim)


def require_order(tensor: Any, order: Sequence[int]) -> Any:
    """Returns the tensor with its dimensions in this order from the outermost, copied only if they lie in another."""
    return ir.ExternKernel.require_stride_order(tensor, [order[::-1].index(dim) for dim in range(len(order))])
