"""Decode attention on Hopper. `kernel.py` reads top to bottom and names the other parts."""
