"""Stock torch.compile with max-autotune, which picks the fastest of PyTorch's kernel and its own templates."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from cutlass_ops.bench.compiled import compiled
from cutlass_ops.bench.rivals.entry import Adapter, Calls, Entry


def max_autotune(function: Callable[..., Tensor]) -> Adapter:
    """`function` is stock PyTorch, and takes the arguments of our call."""

    def enter(ours: Calls) -> Entry:
        tuned = compiled(function, "max-autotune-no-cudagraphs")  # The benchmark captures its own graphs.
        return Entry([partial(tuned, *call.args, **call.keywords) for call in ours])

    return enter
