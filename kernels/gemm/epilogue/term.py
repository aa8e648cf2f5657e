"""The base of the epilogue's terms, and how a term declares the tensors that it reads."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self


class Staging(enum.Enum):
    """What an operand varies with. This decides how a kernel brings it to the accumulator."""

    A_ROW = "the row of `a`, which a gather picks; a vector in shared memory"
    ROW = "the row of the output; a vector in shared memory"
    COLUMN = "the column of a weight; a vector in shared memory for each weight"
    TILE = "the element of the output; read as the tile is stored"
    SCALAR = "nothing; a register, loaded before the first tile"


@dataclass(frozen=True)
class Operand:
    """A tensor that an epilogue reads."""

    name: str
    staging: Staging
    is_optional: bool  # Some weights may lack it, and read zeros.
    content: Any  # what the term's field holds

    @property
    def is_by_column(self) -> bool:
        return self.staging is Staging.COLUMN

    @property
    def is_tile(self) -> bool:
        return self.staging is Staging.TILE

    @property
    def is_by_row(self) -> bool:
        return self.staging in (Staging.A_ROW, Staging.ROW)


def reads(staging: Staging, is_optional: bool = False) -> Any:
    """Declares a term's field to be an operand. Its name must be unique within an epilogue."""
    return field(metadata={"staging": staging, "is_optional": is_optional})


@dataclass(frozen=True)
class Term:
    """One step from the accumulator to the output.

    In a request, an operand's field holds a tensor that broadcasts to `[groups, M, N]`, or for `Staging.COLUMN` a
    tuple with a tensor for each weight. In a kernel's spec it holds the dtype. Other fields are compile-time constants.

    A subclass defines `apply(f, x, **operands)`, with `f` a namespace of elementwise functions: `torch_math`,
    `device_math` or Triton's. It must give 0 where `x` and its operands are 0, which is how rows outside every group
    come out as zeros.
    """

    takes_integers: ClassVar[bool] = False  # `x` is an int8 matmul's exact sum, not yet converted to fp32.
    apply: ClassVar[Callable[..., Any]]

    def operands(self) -> Iterator[Operand]:
        for each in fields(self):
            if each.metadata:
                yield Operand(each.name, content=getattr(self, each.name), **each.metadata)

    def map(self, function: Callable[[Operand], Any]) -> Self:
        """Returns the term with each operand replaced by what `function` makes of it."""
        return replace(self, **{operand.name: function(operand) for operand in self.operands()})
