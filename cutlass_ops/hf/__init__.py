"""transformers models on our ops."""

from cutlass_ops.hf.checkpoints import Prepared, prepare
from cutlass_ops.hf.loading.pretrained import from_pretrained
from cutlass_ops.hf.optimization import Summary, compile_decode, compile_prefill, optimize, prepare_batching

__all__ = [
    "Prepared",
    "Summary",
    "compile_decode",
    "compile_prefill",
    "from_pretrained",
    "optimize",
    "prepare",
    "prepare_batching",
]
