"""`cutlass-ops doctor`: what this machine has, and whether the kernels are right on its card."""
