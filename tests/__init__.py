"""The tests. Each can import its shared tools as `tests.helpers`."""
