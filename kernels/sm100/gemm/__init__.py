"""The Blackwell matmul. What does not touch the tensor cores is Hopper's."""
