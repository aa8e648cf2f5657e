"""The parts of `attention` and `decode_attention` that are not their interface."""
