"""transformers models on our ops."""

from cutlass_ops.hf.checkpoints import Prepared, prepare
from cutlass_ops.hf.optimization import Summary, compile_decode, compile_prefill, optimize

__all__ = ["Prepared", "Summary", "compile_decode", "compile_prefill", "optimize", "prepare"]
