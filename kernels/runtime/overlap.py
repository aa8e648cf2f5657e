"""How far a compiled graph's matmul may run ahead of the kernels before it.

Our kernels let the next one start before they themselves have waited, so any number of them may be in flight. A weight
is safe to read early only if the graph never writes it, and a fence has passed since whatever did. A grouped
matmul finds its weights by offsets that the graph does write, so it needs a fence after those too.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_fenced = ContextVar("is_fenced", default=False)


class Overlap(enum.IntEnum):
    PREFETCH = 0  # Before its wait, the matmul only brings weights to the L2, which is coherent.
    FENCE = 1  # Likewise, and no later kernel starts until all earlier ones have finished.
    STREAM = 2  # It fills its pipeline with weights before its wait.


def resolve(name: str) -> Overlap:
    """Returns the overlap that a wrapper names, for a matmul whose weights its graph does not write."""
    is_fence = name == "fence_offsets" or (name == "fence" and not _is_fenced.get())
    return Overlap.FENCE if is_fence else Overlap.STREAM


@contextmanager
def fenced() -> Iterator[None]:
    """Spares the block's graphs their fences. It must follow an ordinary launch, and must write no weight."""
    token = _is_fenced.set(True)
    try:
        yield
    finally:
        _is_fenced.reset(token)
