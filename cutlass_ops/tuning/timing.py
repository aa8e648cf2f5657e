"""Times GPU calls against each other, over interleaved replays of CUDA graphs."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

_L2_MULTIPLE = 3
_MAX_COPIES = 256
# A replay costs a few microseconds of its own, which this length makes negligible.
_REPLAY_US = 1000


def copies_needed(nbytes: int) -> int:
    """Returns how many copies of an operand to take in turn, so that none is still in the L2 at its next turn."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(math.ceil(_L2_MULTIPLE * l2_bytes / max(nbytes, 1)), _MAX_COPIES)


def rotated(tensor: torch.Tensor, copies: int | None = None) -> list[torch.Tensor]:
    """Returns the tensor and its clones: by default, as many as defeat the L2."""
    return [tensor, *(tensor.clone() for _ in range((copies or copies_needed(tensor.nbytes)) - 1))]


def time_interleaved(candidates: Mapping[str, Sequence[Call]], rounds: int = 15) -> dict[str, float]:
    """Returns each candidate's median microseconds a call. A candidate is a list of calls, one for each rotated copy.

    weights = rotated(b)
    time_interleaved({"ours": [partial(cutlass_ops.scaled_mm, a, w, scale_a, scale_b) for w in weights]})
    """
    graphs, counts = {}, {}
    for name, calls in candidates.items():
        graphs[name] = _capture(calls)
        once = min(_time_replays([graphs[name]] * 3))
        repeats = min(math.ceil(_REPLAY_US / once), 1 + 500 // len(calls))
        if repeats > 1:
            graphs[name] = _capture(list(calls) * repeats)
        counts[name] = len(calls) * repeats

    # Each round starts with another candidate, so that all meet the same clocks and the same predecessors.
    names = list(candidates)
    order = [names[(turn + index) % len(names)] for turn in range(rounds + 1) for index in range(len(names))]
    timed = list(zip(order, _time_replays([graphs[name] for name in order]), strict=True))[len(names) :]
    return {name: statistics.median(us for who, us in timed if who == name) / counts[name] for name in names}


def release() -> None:
    """Hands back the memory that the timings took."""
    _filler.cache_clear()
    torch.cuda.empty_cache()


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    # Not `torch.cuda.graph`, which hands all cached memory back to the driver at every capture.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        calls[0]()  # Compiles, and lets libraries set up this stream's workspace.
        torch.cuda.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")  # Other threads may go on using the GPU.
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def _time_replays(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """Returns the microseconds of each replay. The host runs ahead, so the GPU never waits for a launch."""
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in graphs]
    for graph, (start, end) in zip(graphs, events, strict=True):
        # Loads marked "evict first" spare what is in the L2, so they would go on hitting what another left there.
        _filler(torch.cuda.current_device()).sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]


@functools.cache
def _filler(device: int) -> torch.Tensor:
    """Returns a tensor whose reading replaces everything in the L2."""
    size = _L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size
    return torch.zeros(size // 4, dtype=torch.float32, device=device)
