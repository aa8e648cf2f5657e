"""transformers models on our ops. Importing this registers `attn_implementation="cutlass_ops"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from cutlass_ops.hf.attention import attention_forward
from cutlass_ops.hf.checkpoints import Prepared, prepare
from cutlass_ops.hf.decode import compile_decode
from cutlass_ops.hf.masks import make_mask
from cutlass_ops.hf.prefill import compile_prefill

__all__ = ["Prepared", "compile_decode", "compile_prefill", "prepare"]

AttentionInterface.register("cutlass_ops", attention_forward)
AttentionMaskInterface.register("cutlass_ops", make_mask)
