"""Notes the calls of our ops that a script makes, eager or compiled, with the sizes that they really have."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from cutlass_ops.ops import operator
from cutlass_ops.tuning import OPS, trials
from cutlass_ops.tuning.calls import Call


@contextmanager
def watching() -> Iterator[Counter[Call]]:
    """Counts each kind of call. It touches no data, so a capture of a CUDA graph goes on undisturbed."""
    calls: Counter[Call] = Counter()

    def note(op: str, call: operator.Call, outs: Sequence[Tensor]) -> None:
        if op in OPS and not trials.is_running():
            calls[Call.of(op, outs[0].device, vars(call) | {"out": outs[0]})] += 1

    with operator.observing(note):
        yield calls
