"""The steps of `flash_attn_with_kvcache`. Tensors are `[B, S, H, D]`, as there."""
