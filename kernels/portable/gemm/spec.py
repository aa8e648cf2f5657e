"""Everything that one compiled matmul is specialized on. No size is among it."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.request import Form, promotes

MAX_SPLITS = 8


class Arguments(NamedTuple):
    """Triton sees no tensor and no literal size, so it specializes on nothing that the spec does not name."""

    matmul: GemmArguments
    splits: Any = 1
    workspace: Any = 0  # an address


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int  # columns of weights, which the two sides of a gated matmul share
    depth: int = 128  # bytes of a row of `a` in one step
    warps: int = 4
    stages: int = 4
    splits: int = 1  # along K; dense, batched and merged matmuls only

    @property
    def name(self) -> str:
        split = f"_split{self.splits}" if self.splits > 1 else ""
        return f"triton_{self.tile_m}x{self.tile_n}x{self.depth}_w{self.warps}_s{self.stages}{split}"


class Layout(enum.Enum):
    """The layout of an operand `[rows, K]`."""

    K_MAJOR = "runs of 16 aligned bytes along K"
    ROW_MAJOR = "runs of 16 aligned bytes along the rows"
    STRIDED = "anything, read an element at a time"


class Stage(enum.Enum):
    WHOLE = "sums all of K, and writes the output"
    SPLIT = "sums a part of K into the workspace"
    FINISH = "adds the parts in order, and writes the output"


@dataclass(frozen=True)
class Variant:
    """What a call asks for, whatever the tile."""

    a: torch.dtype
    b: torch.dtype
    epilogue: Epilogue
    form: Form = Form.DENSE
    fast_accum: bool = False
    blockwise: bool = False
    halves: bool = False  # The sides of the gate are the halves of one weight.
    gather: torch.dtype | None = None
    packed: Packed | None = None
    layouts: tuple[Layout, ...] = (Layout.K_MAJOR,) * 3  # of a, and of each side's b
    aligned: bool = True  # whether the output and any tile operand are in runs of 16 aligned bytes

    @property
    def promotes(self) -> bool:
        """Whether each step's product is added in fp32, outside the FP8 tensor cores."""
        return promotes(self.a, self.fast_accum)

    @property
    def loads_via_registers(self) -> bool:
        """Whether an operand must pass through registers. The tensor cores transpose 16-bit operands only."""
        return Layout.STRIDED in self.layouts or (self.b.itemsize == 1 and Layout.ROW_MAJOR in self.layouts)


@dataclass(frozen=True)
class Spec(Variant):
    capability: int = 0  # 0 for the interpreter
    config: Config = Config(64, 64)
    stage: Stage = Stage.WHOLE
    source: str = ""  # Triton's cache does not see into the plain Python that the epilogue calls.

    @property
    def tile_m(self) -> int:
        return self.config.tile_m

    @property
    def tile_n(self) -> int:
        """The tile's columns of the output."""
        return self.config.tile_n // self.epilogue.sides

    @property
    def tile_k(self) -> int:
        return self.config.depth // self.a.itemsize

    @property
    def swaps(self) -> bool:
        """Whether the weights take the rows of the tensor cores, which want 64 and can read those from registers."""
        return self.config.tile_m < 64 or self.packed is not None

    @property
    def encoding(self) -> str:
        return self.packed.encoding if self.packed else ""

    @property
    def packed_element(self) -> str:
        return self.packed.element if self.packed else ""

    @property
    def packed_block_n(self) -> int:
        return self.packed.block_n if self.packed else 1

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def row_grain(self) -> int:
        """The alignment of a tile's first row."""
        return 16 // self.a.itemsize if self.layouts[0] is Layout.ROW_MAJOR else 1

    @property
    def k_grain(self) -> int:
        """The number that K is known to be a multiple of."""
        is_padded = self.packed and self.packed.bits == 4  # Its blocks say nothing about K.
        runs = zip((self.a,) if is_padded else (self.a, self.b, self.b), self.layouts, strict=False)
        return max(16 // dtype.itemsize if layout is Layout.K_MAJOR else 1 for dtype, layout in runs)

    @property
    def record_words(self) -> int:
        """The length of a list's record: its first tile, M, N and K, and three words for each view."""
        return 4 + 3 * (5 + len(self.epilogue.operands))

    def tiles(self, m: int, n: int) -> int:
        return -(-m // self.tile_m) * -(-n // self.tile_n)
