"""The RMS norm and the quantization in Triton."""
