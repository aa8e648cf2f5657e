"""Decode attention on tcgen05. Keys, and then columns of V, take the 128 lanes; the few rows take the columns."""
