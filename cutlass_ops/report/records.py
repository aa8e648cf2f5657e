"""The records that a report is made of."""

from dataclasses import dataclass, field
from typing import NamedTuple

# By argument name. A dynamic size is given as its symbol, such as "s0".
Shapes = dict[str, tuple[int | str, ...]]


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one run of a matmul or an attention must do at least. For any other call it is 0."""

    bytes: int = 0  # of its operands as they are stored, and of its result
    flops: int = 0
    floor_us: float = 0.0  # on the report's card, if it has one
    repeats: int = 1  # the layers that share this call's compiled code


@dataclass(frozen=True)
class Routed(Cost):
    """One call of an op of ours in a compiled graph."""

    op: str  # such as "scaled_mm"
    replaces: str | None  # the aten op, or None where the user called ours by hand
    shapes: Shapes
    folded: tuple[str, ...]  # the neighbouring work that the call took over
    kernel: str
    source: str  # "path:line", or empty if the graph does not say
    module: str = field(default="", compare=False)  # such as "layers.0.mlp", or empty outside any module


@dataclass(frozen=True)
class Skipped(Cost):
    """One call that is left to stock PyTorch."""

    op: str  # such as "aten._scaled_mm"; for a fusion that was not made, its name
    shapes: Shapes
    reason: str
    source: str
    module: str = field(default="", compare=False)
    advice: str = ""  # what the user can do about it


class Coverage(NamedTuple):
    """Shares of all the matmuls' and attention's work, from 0 to 1."""

    bytes: float
    flops: float


@dataclass(frozen=True)
class Left:
    """The calls of one op that are left to stock for one reason."""

    op: str
    calls: int
    bytes: float  # as shares, like those of `Coverage`
    flops: float
    source: str  # of the largest
    modules: str
    reason: str
    advice: str


@dataclass(frozen=True)
class Break:
    """A place where torch.compile ended a graph."""

    source: str
    cause: str
    advice: str
    skips_function: bool  # The function around it runs uncompiled.


@dataclass
class Checked:
    """One rewrite or fusion that runs beside the stock ops that it replaced."""

    op: str  # ours; for a rewrite with no kernel of ours, the aten op
    folded: tuple[str, ...]
    source: str
    module: str
    runs: int = 0
    worst: float = 0.0  # the largest error so far, as a share of its tolerance
    mismatch: str | None = None  # where and by how much it disagreed
    why_unchecked: str | None = None

    @property
    def name(self) -> str:
        folded = f" ({', '.join(self.folded)})" if self.folded else ""
        return f"{self.op}{folded} at {self.source or 'an unknown line'}{f' in {self.module}' * bool(self.module)}"


class MismatchError(RuntimeError):
    """In the check mode, a rewrite's result differs from stock's by more than rounding explains."""

    def __init__(self, checked: Checked) -> None:
        super().__init__(checked)
        self.checked = checked

    def __str__(self) -> str:
        return f"{self.checked.name} disagrees with stock: {self.checked.mismatch}"


@dataclass(frozen=True)
class GraphNode:
    name: str
    op: str
    inputs: tuple[str, ...]  # names of earlier nodes
    result: str  # such as "bf16[16, 4096]"
    source: str
    module: str
    mark: str  # "replaced", "ours", "added", "skipped" or ""
    note: str  # the kernel of one of ours, or the reason for a skip
    change: int | None  # shared by the nodes that one rewrite or fusion removed and added


@dataclass(frozen=True)
class Drawing:
    """One graph, node by node."""

    before: list[GraphNode]
    after: list[GraphNode]
