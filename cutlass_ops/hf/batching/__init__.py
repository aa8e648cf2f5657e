"""transformers' continuous batching, with its own scheduler and paged cache, and our attention."""
