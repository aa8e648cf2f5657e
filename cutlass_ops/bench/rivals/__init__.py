"""Optional rivals: other libraries' kernels, and Inductor's max-autotune. None is imported until it is entered."""
