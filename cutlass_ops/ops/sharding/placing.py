"""Picks the axis that each dimension of the mesh splits, and gives the placements that follow from it."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from cutlass_ops.ops.library import tensors_in
from cutlass_ops.ops.sharding.rules import Arguments, Rule


class Split:
    """The axis that each mesh dimension splits: that of the first tensor sharded along a splittable one, or None."""

    def __init__(self, rule: Rule, given: Arguments, mesh: DeviceMesh) -> None:
        self._rule, self.mesh = rule, mesh
        self.axes: list[str | None] = []
        for mesh_dim in range(mesh.ndim):
            sharded = self._sharded_axes(given, mesh_dim)
            self.axes.append(next((axis for axis in sharded if self._divides(axis, mesh_dim)), None))

    def placements(self, tensor: Tensor, letters: str) -> tuple[Placement, ...]:
        dims = {axis: dim for dim, axis in _axes_of(tensor, letters).items()}
        return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in self.axes)

    def output_placements(self, output: Tensor, letters: str) -> list[Placement]:
        pairs = zip(self.axes, self.placements(output, letters), strict=True)
        return [Partial() if self._is_summed(axis) else placement for axis, placement in pairs]

    def times_added(self, letters: str) -> int:
        """Returns how many of the ranks whose results are summed hold the same part of a tensor."""
        return math.prod(
            self._ranks(axis) for axis in set(self.axes) if self._is_summed(axis) and axis not in [*letters]
        )

    def _is_summed(self, axis: str | None) -> bool:
        return axis is not None and axis not in self._rule.outputs[0]

    def _ranks(self, axis: str | None) -> int:
        return math.prod(self.mesh.size(mesh_dim) for mesh_dim, other in enumerate(self.axes) if other == axis)

    def _divides(self, axis: str, mesh_dim: int) -> bool:
        chunks = self._rule.chunks.get(axis)
        return chunks is None or chunks % (self._ranks(axis) * self.mesh.size(mesh_dim)) == 0

    def _sharded_axes(self, given: Arguments, mesh_dim: int) -> Iterator[str]:
        for name, letters in (self._rule.large | self._rule.others).items():
            for tensor in tensors_in(given.get(name)):
                # The subclass of Shard is strided, and its shards are not contiguous.
                if isinstance(tensor, DTensor) and type(placement := tensor.placements[mesh_dim]) is Shard:
                    axes = _axes_of(tensor, letters)
                    if placement.dim in axes:
                        yield axes[placement.dim]


def is_gathered(before: Sequence[Placement], after: Sequence[Placement]) -> bool:
    return any(not old.is_replicate() and old != new for old, new in zip(before, after, strict=True))


def _axes_of(tensor: Tensor, letters: str) -> dict[int, str]:
    pairs = zip(reversed(range(tensor.ndim)), reversed(letters), strict=False)
    return {dim: axis for dim, axis in pairs if axis != "_" and tensor.shape[dim] != 1}
