"""Triton kernels, for every NVIDIA GPU from sm80 on, and for a CPU under TRITON_INTERPRET=1."""
