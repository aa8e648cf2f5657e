"""The entry point of every compiled CuTe kernel. It reads the kernel's arguments from an array of words on the host.

One pointer crosses from Python far faster than nested tuples do. The array is read before the launch returns.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Float64, Int64


class Entry:
    """`example` has the structure of the program's arguments: nested tuples of ints and floats."""

    def __init__(self, program: Callable[..., None], example: tuple[Any, ...]) -> None:
        self.program, self.example = program, example

    @cute.jit
    def __call__(self, words: Int64, stream: CUstream) -> None:
        self.program(_read(self.example, words, itertools.count()), stream)


def _read(example: Any, words: Int64, places: Iterator[int]) -> Any:
    if isinstance(example, tuple):
        return tuple.__new__(type(example), [_read(field, words, places) for field in example])
    kind = Float64 if isinstance(example, float) else Int64
    pointer = cute.make_ptr(kind, words + 8 * next(places), cutlass.AddressSpace.generic, assumed_align=8)
    word = cute.make_tensor(pointer, cute.make_layout(1))[0]
    return Float32(word) if kind is Float64 else word
