"""The table that describes a list of matmuls: for each group a record of its arguments, and then its tensor maps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.arguments import ABSENT, GemmArguments, View, WeightViews
from cutlass_ops.kernels.gemm.cute.spec import TileSpec, Variant
from cutlass_ops.kernels.gemm.epilogue.term import Operand

TENSOR_MAP_BYTES = 128
FIELD_BYTES = 2 * TENSOR_MAP_BYTES
RECORD_BYTES = FIELD_BYTES + 3 * TENSOR_MAP_BYTES  # the fields, then the tensor maps of a and of each side's b
CAPACITIES = (8, 32, 128)  # records a launch; parameters are limited to 32 KiB, and large ones are slow

_STORED = object()


def record_length(variant: Variant) -> int:
    """Returns the number of 64-bit words in a record. The first three are M, N and K."""
    return len(to_record(variant, _template(variant)))


def to_record(variant: Variant, arguments: GemmArguments) -> tuple[Any, ...]:
    """Returns the fields of one group that the kernel cannot know. A gated weight is given whole."""

    def stored(template: Any, value: Any) -> Iterator[Any]:
        if template is _STORED:
            yield value
        elif isinstance(template, tuple):
            for pair in zip(template, value, strict=True):
                yield from stored(*pair)

    return tuple(stored(_template(variant), arguments))


def from_record(variant: Variant, words: Sequence[Any], constant: Callable[[int], Any]) -> GemmArguments:
    """Returns the group as a matmul of its own, inside a kernel. `constant` makes a field of an int."""
    remaining = iter(words)

    def filled(template: Any) -> Any:
        if isinstance(template, tuple):
            return tuple.__new__(type(template), map(filled, template))
        return next(remaining) if template is _STORED else constant(template)

    group = filled(_template(variant))
    if variant.epilogue.gate is None:
        return group
    # The second side follows the first along N. Blockwise scales stay whole, as it may begin within a block.
    (first,), columns = group.weights, variant.epilogue.column_operands
    operands = tuple(
        view._replace(address=view.at(operand.content, 0, group.n, 0))
        for view, operand in zip(first.operands, columns, strict=True)
    )
    second = first._replace(b=first.b._replace(address=first.b.at(variant.b, group.n, 0, 0)), operands=operands)
    return group._replace(weights=(first, second))


def _template(variant: Variant) -> GemmArguments:
    def matrix(is_row_major: bool) -> View:
        return View(_STORED, _STORED, 1) if is_row_major else View(_STORED, 1, _STORED)

    def operand_view(operand: Operand) -> View:
        varies = operand.is_by_row or operand.is_tile, operand.is_by_column or operand.is_tile
        return View(_STORED, *(_STORED if each else 0 for each in varies))

    scales = View(_STORED, _STORED, _STORED) if variant.format is not None else ABSENT
    epilogue = variant.epilogue
    weight = WeightViews(matrix(variant.k_major[1]), scales, ABSENT, tuple(map(operand_view, epilogue.column_operands)))
    operands = tuple(map(operand_view, epilogue.shared_operands))
    a = matrix(variant.k_major[0])
    return GemmArguments(_STORED, _STORED, _STORED, 1, a, scales, (weight,), matrix(True), operands)


@dataclass(frozen=True)
class TableSpec:
    """The kernel that writes up to `capacity` groups into the table, with the boxes that one CTA of `gemm` loads."""

    gemm: TileSpec
    capacity: int

    @property
    def arch(self) -> str:
        return self.gemm.arch

    @property
    def name(self) -> str:
        return f"{self.gemm.family}_list_table"

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """Its arguments are the address of the first record, the number of records, and their fields."""
        from cutlass_ops.kernels.gemm.cute.list_table import TableWriter

        return TableWriter(self.gemm.one_cta), (0, 0, ((0,) * record_length(self.gemm),) * self.capacity)
