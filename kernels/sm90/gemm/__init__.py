"""The one Hopper matmul behind every matmul op. `kernel.py` reads top to bottom and names the other parts."""
