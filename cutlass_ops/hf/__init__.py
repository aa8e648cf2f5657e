"""transformers models on our ops."""

from cutlass_ops.hf.checkpoints import Prepared, prepare
from cutlass_ops.hf.decode import compile_decode
from cutlass_ops.hf.prefill import compile_prefill

__all__ = ["Prepared", "compile_decode", "compile_prefill", "prepare"]
