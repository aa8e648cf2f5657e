"""Blackwell kernels, on tcgen05 and tensor memory. They have been compiled, and never run."""
