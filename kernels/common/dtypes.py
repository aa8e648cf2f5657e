"""Maps torch's dtypes to the DSL's types."""

from typing import Any

import cutlass
import torch

_TYPES = {
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.bool: cutlass.Uint8,
    torch.int8: cutlass.Int8,
    torch.uint8: cutlass.Uint8,
    torch.int16: cutlass.Int16,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
}


def dsl_type(dtype: torch.dtype) -> Any:
    return _TYPES[dtype]
