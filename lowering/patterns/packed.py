"""A packed weight as nodes of a graph, and the calls that multiply by it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.packed import ENCODINGS
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import as_matrix, aten, hint, value
from cutlass_ops.lowering.patterns.epilogue import Epilogue
from cutlass_ops.ops import fused_mixed_mm, mixed_mm

_TENSORS = ("data", "scales", "zeros", "column_scales")


class PackedNodes(NamedTuple):
    data: Node
    scales: Node
    zeros: Node | None
    column_scales: Node | None
    bits: int
    signed: bool
    encoding: str

    @staticmethod
    def of(given: dict[str, Any]) -> "PackedNodes":
        return PackedNodes(*(given[name] for name in PackedNodes._fields))

    @property
    def tensors(self) -> list[Node]:
        return [x for name in _TENSORS if (x := getattr(self, name)) is not None]

    @property
    def block_n(self) -> int:
        """Only at a multiple of this can its columns be cut."""
        return ENCODINGS[self.encoding].block_n if self.bits == 4 else 1

    @property
    def kind(self) -> tuple[object, ...]:
        """What two weights of one launch have in common."""
        groups = value(self.scales).shape[0]
        return str(groups), *(value(x).dtype for x in self.tensors), self.bits, self.signed, self.encoding

    @property
    def problem(self) -> dict[str, Any]:
        return {"bits": self.bits, "encoding": self.encoding}

    def build_columns(self, graph: Builder, start: int, end: int) -> "PackedNodes":
        tables: dict[str, Any] = {
            name: graph.columns(x, start, end) for name in _TENSORS[1:] if (x := getattr(self, name))
        }
        data = graph.call(aten.slice.Tensor, self.data, 0, start // self.block_n, end // self.block_n)
        return self._replace(data=data, **tables)


def takes_residual(a: Node, product: Node, bits: int) -> bool:
    (m, k), n = as_matrix(value(a)), hint(value(product).shape[-1])
    return not routing.why_stock_is_better("fused_mixed_mm", value(a).device, m=m, n=n, k=k, bits=bits)


def build_product(graph: Builder, a: Node, weight: PackedNodes, epilogue: Epilogue) -> Node:
    """Returns `[M, N]`, with the epilogue's bias, activation and residual."""
    n = graph.size(weight.scales, 1)
    bias, activation = epilogue.build_bias(graph, n), epilogue.activation
    if epilogue.residual is None:
        return graph.call(mixed_mm.OP, a, **weight._asdict(), bias=bias, activation=activation)
    residual = epilogue.build_residual(graph, graph.size(a, 0), n)
    return build_fused(graph, a, [weight], [bias], activation=activation, residual=residual)


def build_fused(
    graph: Builder, a: Node, weights: Sequence[PackedNodes], biases: Sequence[Node | None], **options: Any
) -> Node:
    """Returns a call of `fused_mixed_mm`."""
    lists = ([x for weight in weights if (x := getattr(weight, name)) is not None] for name in _TENSORS)
    first, biases = weights[0], list(biases) if any(biases) else []
    return graph.call(fused_mixed_mm.OP, a, *lists, biases, first.bits, first.signed, first.encoding, **options)
