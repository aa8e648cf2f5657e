"""Attention with many queries."""
