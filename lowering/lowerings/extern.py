"""What the lowerings share: their registration, operands in the fast layout, and the call in the wrapper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from cutlass_ops.lowering import patches
from cutlass_ops.lowering.nodes import name_arguments, value
from cutlass_ops.ops.shortcut import replayed

# Keys of a node's meta, set by the pass.
PLANNED = "cutlass_ops_planned"
OUTPUT_ORDER = "cutlass_ops_output_order"  # the output's dimensions from the outermost, if not contiguous


@dataclass(frozen=True)
class Lowering:
    op: torch._ops.OpOverload
    run_into: Callable[..., None]
    # From the op's arguments by name to its result in Inductor's IR, or to None for a plain call of the op.
    lower: Callable[[dict[str, Any]], Any]
    # From the same as fake tensors to the arguments of the kernel module's `describe`.
    problem: Callable[[dict[str, Any]], dict[str, object]]

    @property
    def name(self) -> str:
        return self.op._opname

    def register(self) -> None:
        # Code from the graph cache is not lowered again, so the name must exist before any is loaded.
        setattr(extern_kernels, f"cutlass_ops_{self.name}", replayed(self.name, self.run_into))
        call_op = fallback_handler(self.op, add_to_fallback_set=False)

        @register_lowering(self.op, type_promotion_kind=None)
        def lower(*args: Any, **kwargs: Any) -> Any:
            # Without our pass, the cache key says nothing of us: another process, with other code or none of
            # these names, may load this wrapper. It gets a plain call of the op.
            is_planned = V.graph.current_node.meta.get(PLANNED)
            if is_planned:
                patches.apply("read_back")
            result = self.lower(name_arguments(self.op, args, kwargs)) if is_planned else None
            return call_op(*args, **kwargs) if result is None else result


class _KernelCall(ir.ExternKernelOut):
    """Passes every argument by keyword. The base class has no place for a list, or a tensor that may be None."""

    def __init__(self, name: str, layout: ir.Layout, arguments: dict[str, Any]) -> None:
        tensors = {key: argument for key, argument in arguments.items() if _tensors_in(argument)}
        super().__init__(
            layout,
            [ir.ExternKernel.realize_input(x) for argument in tensors.values() for x in _tensors_in(argument)],
            kwargs={key: argument for key, argument in arguments.items() if key not in tensors},
            python_kernel_name=f"extern_kernels.cutlass_ops_{name}",
        )
        self.templates = [f"{key}={_template(argument)}" for key, argument in tensors.items()]

    def codegen_args(self) -> list[str]:
        codes = iter(super().codegen_args())
        return [template.format(*islice(codes, template.count("{}"))) for template in self.templates]


def _tensors_in(argument: Any) -> list[Any]:
    return [x for x in (argument if isinstance(argument, (list, tuple)) else [argument]) if isinstance(x, ir.IRNode)]


def _template(argument: Any) -> str:
    """The argument's source, with a blank for each tensor."""
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(map(_template, argument))}]"
    return "{}" if isinstance(argument, ir.IRNode) else repr(argument)


def call_kernel(name: str, layout: ir.Layout, **arguments: Any) -> Any:
    """The buffer that `run_into(**arguments, out=buffer)` fills."""
    patches.apply("peak_memory")
    return ir.TensorBox.create(_KernelCall(name, layout, arguments))


def dense_layout(device: torch.device, dtype: torch.dtype, sizes: Sequence[Any]) -> ir.Layout:
    """Contiguous, unless the pass asked for another order of the dimensions."""
    order = V.graph.current_node.meta.get(OUTPUT_ORDER, range(len(sizes)))
    return ir.FixedLayout(device, dtype, sizes, ir.FlexibleLayout.fill_ordered(sizes, order[::-1]))


def result_layout() -> ir.Layout:
    """The dense layout with the shape and dtype that the op's fake gave."""
    result = value(V.graph.current_node)
    return dense_layout(result.device, result.dtype, convert_shape_to_inductor(result.shape))


def with_innermost(tensor: Any, dim: int) -> Any:
    """The operand with stride 1 along `dim`. One that is already in memory so, such as a weight, is not copied."""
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
    """A matmul's operand with stride 1 along K, its dimension -1 or -2. One of 16 bits may also stay transposed."""
    operand = ir.ExternKernel.realize_input(operand)
    is_decided = not isinstance(operand.get_layout(), ir.FlexibleLayout)
    is_transposed = is_decided and V.graph.sizevars.statically_known_equals(operand.get_stride()[-3 - k_dim], 1)
    is_single_line = V.graph.sizevars.statically_known_equals(operand.get_size()[-3 - k_dim], 1)
    if is_transposed and not is_single_line and operand.get_dtype().itemsize == 2:
        return operand
    return with_innermost(operand, len(operand.get_size()) + k_dim)


def require_order(tensor: Any, order: Sequence[int]) -> Any:
    """The tensor with its dimensions in this order from the outermost, copied only if they lie in another."""
    return ir.ExternKernel.require_stride_order(tensor, [order[::-1].index(dim) for dim in range(len(order))])
