"""Shows the open reports what `optimize` would compile on a GPU. It needs no GPU, and reads no large weight."""

import os
from typing import Any
from unittest import mock

from cutlass_ops.hf.generation.engine import Engine
from cutlass_ops.hf.generation.program import Program
from cutlass_ops.hf.generation.snapshot import layer_paths
from cutlass_ops.hf.generation.tracing import Attention, Borrowed, Entry
from cutlass_ops.hf.optimization import Summary, optimize
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.lowering.capturable import NotCapturableError, Sizes
from cutlass_ops.lowering.inspection import recording
from cutlass_ops.lowering.inspection.explain import compiling_for
from cutlass_ops.lowering.inspection.sizes import at_sizes


def preview(model: Any, which: str, sizes: Sizes, target: Target, kv_cache: str | None = None) -> Summary:
    """Optimizes a model on the CPU, and compiles a pass as far as its source, unless the summary says that it is off.

    The pass's work is counted at `sizes`: the batch, the queries and the cache's slots.
    """
    with mock.patch.dict(os.environ, CUTLASS_OPS_ROUTE="always"):  # On a CPU it would otherwise change nothing.
        summary = optimize(model, kv_cache=kv_cache)
        if which not in summary.on:
            return summary
        here = Engine.of(model).traced(which)
    with compiling_for(target) as device:
        try:
            program = here.on(device)
        except NotCapturableError as refusal:
            summary.note(which, summary.on.pop(which), str(refusal))
        else:
            _compile(program, layer_paths(model), sizes)
    return summary


def _compile(program: Program, paths: list[str], sizes: Sizes) -> None:
    for piece in dict.fromkeys([program.entry, *program.layers, program.exit]):
        depths = program.depths_of(piece)
        own = {**sizes, "slots": _slots(program.entries[depths[0]], sizes["slots"])} if depths else sizes
        with recording.standing_for([paths[depth] for depth in depths]), at_sizes(own):
            piece.finish_only(own)


def _slots(entry: Entry, capacity: int) -> int:
    entry = entry.lender if isinstance(entry, Borrowed) else entry
    return min(capacity, entry.ring) if isinstance(entry, Attention) and entry.ring else capacity
