"""What a matmul does to `a` before it multiplies. One file a term."""
