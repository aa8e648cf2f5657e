"""A call captured as a CUDA graph, and a check that the Python objects which it read are as they were."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

# The graphs that are no longer replayed. A new one takes over the memory of one, which would else stay reserved.
_SPARES: dict[torch.device, list[tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]]] = defaultdict(list)


class Captured:
    """Capturing runs nothing. `torch.cuda.graph` is not used, because it would empty the allocator's cache."""

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, call: Callable[[], Any], device: torch.device) -> None:
        try:
            spare, stream = _SPARES[device].pop()
        except IndexError:
            spare, stream = None, torch.cuda.Stream(device)
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        torch.cuda.current_stream(device).wait_stream(stream)
        with torch.cuda.stream(stream):
            with torch.inference_mode(False):  # It makes tensors for the generator, which later graphs write to.
                self._graph.capture_begin(pool=spare.pool() if spare else None, capture_error_mode="thread_local")
            try:
                self._outputs = call()
            finally:
                self._graph.capture_end()
        weakref.finalize(self, _retire, self._graph, stream, torch.cuda.current_stream(device)).atexit = False

    def replay(self) -> Any:
        """The outputs are overwritten by the next replay."""
        with torch.cuda.device(self._device):
            self._graph.replay()
        return self._outputs


def _retire(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, replayed_on: torch.cuda.Stream) -> None:
    stream.wait_stream(replayed_on)
    _SPARES[stream.device].append((graph, stream))


class Snapshot:
    """The attributes of some objects, by identity, and the entries of those that are lists or dicts."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._objects = list(objects)
        self._values = self._read()

    def holds(self) -> bool:
        values = self._read()
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def _read(self) -> list[object]:
        values: list[object] = [value for each in self._objects for value in vars(each).values()]
        for value in [value for value in values if isinstance(value, (list, dict)) and value]:
            values += value.values() if isinstance(value, dict) else value
        return values
