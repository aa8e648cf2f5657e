"""The tensors that a checkpoint holds for one linear, or for one projection of one expert."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from cutlass_ops.hf.layers import Quantized
from cutlass_ops.hf.routes import LayoutError
from cutlass_ops.ops.checks import either


class StoredLayer:
    """Hands out each tensor once, checked and on the layer's device. The weight stands for `[n, k]`."""

    def __init__(
        self, names: Sequence[str], n: int, k: int, tensors: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self.names, self.n, self.k, self.device = names, n, k, device  # its names in the checkpoint and the model
        self._left = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int | None]) -> Tensor:
        """Returns a copy of a tensor that has one of `shapes`, if any is given. A size of None matches any."""
        if name not in self._left:
            raise LayoutError(f"its {name} is missing")
        tensor = self._left.pop(name).detach()
        if tensor.dtype not in dtypes:
            raise LayoutError(f"its {name} has dtype {tensor.dtype}; it must be {either(dtypes)}")
        if shapes and not any(_matches(tensor.shape, shape) for shape in shapes):
            accepted = either([str(list(shape)).replace("None", "any") for shape in shapes])
            raise LayoutError(f"its {name} has shape {list(tensor.shape)}; it must be {accepted}")
        return tensor.as_subclass(Tensor).to(self.device, copy=True)

    def discard(self, *names: str) -> None:
        for name in names:
            self._left.pop(name, None)

    def discard_zeros(self, *names: str) -> None:
        self.discard(*(name for name in names if name in self._left and not self._left[name].float().any()))

    def read(self, reader: "Reader") -> Quantized:
        """Returns what the reader makes of the layer. A tensor that it leaves might have changed the result."""
        quantized = reader(self)
        if self._left:
            raise LayoutError(f"it has {', '.join(sorted(self._left))}, which is no part of {quantized.format}")
        return quantized


Reader = Callable[[StoredLayer], Quantized]


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Puts the layer's name before the cause of an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{layer} cannot be loaded: {error}") from error


def _matches(shape: torch.Size, wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(each in (size, None) for size, each in zip(shape, wanted, strict=True))
