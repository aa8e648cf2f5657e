"""Hopper kernels in CuTe DSL, and the pure functions that choose their configs."""
