"""Choice of kernel, compilation, the disk cache and launching."""
