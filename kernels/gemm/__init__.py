"""The matmul, described once for every architecture: its request, its terms and its run-time arguments."""
