"""The Triton kernels of both attention ops, and what they share."""
