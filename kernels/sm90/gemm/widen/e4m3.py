"""Widens e4m3 by the conversion unit, which gives fp16."""

from typing import Any

import torch
from cutlass import Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.sm90.gemm.widen.element import Element


class E4M3(Element):
    def from_bytes(self, word: Int32, is_upper: Int32) -> Int32:
        return ptx.widen_fp8(torch.float8_e4m3fn, word >> 16 * is_upper)[0]

    def weight(self, pair: Int32, terms: Any) -> Int32:
        if terms is None and self.dtype == torch.float16:
            return pair
        return super().weight(ptx.unpack(torch.float16, pair), terms)
