"""What the bits of a packed weight stand for, and which scales go with them."""

from typing import NamedTuple

import torch

FLOAT_SCALES = (torch.bfloat16, torch.float16, torch.float32)
E8M0 = torch.uint8  # As a scale, a byte `e` stands for 2^(e - 127). Checkpoints store it so.


class Encoding(NamedTuple):
    """A kernel widens by `element`: "int", "e2m1", "e4m3", "offset", or "table", which looks `values` up."""

    name: str
    element: str
    bits: tuple[int, ...]
    groups: tuple[int, ...]  # of K that may share a scale; 0 is all of it
    scales: tuple[torch.dtype, ...] = FLOAT_SCALES
    values: tuple[float, ...] = ()  # of the 16 codes, unless they are integers
    has_column_scales: bool = False  # a second scale, in fp32, which the epilogue applies
    block_n: int = 16  # the columns in one block of 4-bit data
