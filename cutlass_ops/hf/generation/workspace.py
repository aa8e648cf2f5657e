"""The memory that one `generate()` at a time works in, and the CUDA graphs that have its addresses."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from cutlass_ops.hf.generation.graphs import Graphs

_LEAST_BYTES = 1 << 14  # so that the small buffers seldom grow


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device, self.graphs = device, Graphs(device)
        self._buffers: dict[Hashable, Tensor] = {}
        self._views: dict[Hashable, tuple[object, Tensor]] = {}
        self._idle = torch.cuda.Event() if device.type == "cuda" else None
        # PyTorch hands out the same few streams again and again. One of this priority is none that we capture on.
        self.aside = torch.cuda.Stream(device, priority=-1) if self._idle else None

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The named buffer, in this shape. A buffer that has to grow loses its contents, and every graph is dropped."""
        layout, size = (tuple(shape), dtype), math.prod(shape) * dtype.itemsize
        if name in self._views and self._views[name][0] == layout:
            return self._views[name][1]
        self._views.pop(name, None)
        with torch.inference_mode(False):
            if name not in self._buffers or len(self._buffers[name]) < size:
                self._release(name)
                self._buffers[name] = torch.empty(max(size, _LEAST_BYTES), dtype=torch.uint8, device=self.device)
            view = self._buffers[name][:size].view(dtype).view(layout[0])
        self._views[name] = layout, view
        return view

    def _release(self, name: Hashable) -> None:
        if (buffer := self._buffers.pop(name, None)) is not None:
            self.graphs.clear()
            if buffer.is_cuda:  # It may have been allocated on another stream than the one that still uses it.
                buffer.record_stream(torch.cuda.current_stream())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The last call may have left a step running, on another stream."""
        with torch.cuda.device(self.device) if self._idle else nullcontext():
            if self._idle:
                self._idle.wait()
            try:
                yield
            finally:
                if self._idle:
                    self._idle.record()
