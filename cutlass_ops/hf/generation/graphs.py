"""CUDA graphs that are captured once and kept. They share one pool of memory, so only one may run at a time."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch

MAX_GRAPHS = 64

# While one thread captures, PyTorch lets no other draw random numbers on that GPU, or replay a graph.
launching = threading.RLock()


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: OrderedDict[Hashable, torch.cuda.CUDAGraph] = OrderedDict()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def run(self, key: Hashable, prepare: Callable[[], Callable[[], None]]) -> None:
        """Replays the graph of `key`. If there is none, runs the call that `prepare` returns, and then captures it."""
        with launching:
            if (graph := self._graphs.get(key)) is not None:
                self._graphs.move_to_end(key)
                graph.replay()
                return
            call = prepare()
            call()  # It also loads and tunes the kernels, which a capture could not.
            if self._stream is not None:
                self._graphs[key] = self._newest = self._capture(call)
                if len(self._graphs) > MAX_GRAPHS:
                    self._graphs.popitem(last=False)

    def clear(self) -> None:
        with launching:
            self._graphs.clear()

    def _capture(self, call: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Capturing runs nothing. `torch.cuda.graph` is not used, because it would empty the allocator's cache."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        pool = None if self._newest is None else self._newest.pool()
        gc.disable()  # Freeing another model's graph would end the capture.
        try:
            with torch.cuda.stream(self._stream):
                with torch.inference_mode(False):  # It makes tensors for the generator, which later graphs write to.
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    call()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph
