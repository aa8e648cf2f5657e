"""Prefill attention (many queries) on Hopper."""
