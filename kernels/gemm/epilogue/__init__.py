"""What a matmul does with its accumulator: a sequence of terms, each described once, in a file of this folder."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.term import Operand, Staging, Term


@dataclass(frozen=True)
class Epilogue:
    """The terms are applied in order, in fp32, and the result is rounded once to `out`."""

    out: torch.dtype
    terms: tuple[Term, ...] = ()

    @cached_property
    def gate(self) -> Gate | None:
        return next((term for term in self.terms if isinstance(term, Gate)), None)

    @property
    def sides(self) -> int:
        """The number of products that make one output."""
        return 1 if self.gate is None else 2

    @property
    def interleaved(self) -> bool:
        return self.gate is not None and self.gate.interleaved

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(operand for term in self.terms for operand in term.operands())

    @cached_property
    def column_operands(self) -> tuple[Operand, ...]:
        """The operands that each weight has its own of."""
        return self.staged(Staging.COLUMN)

    @cached_property
    def shared_operands(self) -> tuple[Operand, ...]:
        """The operands that all weights share."""
        return tuple(operand for operand in self.operands if not operand.is_by_column)

    def staged(self, *stagings: Staging) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.staging in stagings)

    def has(self, kind: type[Term]) -> bool:
        return any(isinstance(term, kind) for term in self.terms)

    def map(self, function: Callable[[Operand], Any]) -> "Epilogue":
        """Returns the epilogue with each operand replaced by what `function` makes of it."""
        return Epilogue(self.out, tuple(term.map(function) for term in self.terms))

    def apply(self, f: Any, products: Iterable[Any], load: Callable[[Operand, int], Any]) -> Any:
        """Returns the output in fp32, from each side's product. `load(operand, side)` gives an operand's value."""

        def through(terms: Sequence[Term], x: Any, side: int) -> Any:
            for term in terms:
                x = x if term.takes_integers else f.to_float32(x)
                x = term.apply(f, x, **{operand.name: load(operand, side) for operand in term.operands()})
            return f.to_float32(x)

        if self.gate is None:
            return through(self.terms, next(iter(products)), 0)
        place = self.terms.index(self.gate)
        sides = [through(self.terms[:place], product, side) for side, product in enumerate(products)]
        return through(self.terms[place + 1 :], self.gate.apply(f, *sides), 0)
