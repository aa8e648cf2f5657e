"""The one Triton matmul behind every portable matmul op."""
