"""Kernels that normalize and quantize the rows of a matrix."""
