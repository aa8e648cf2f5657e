import torch

import cutlass_ops
from tests.test_examples import snippets


def test_the_code_in_the_page_runs(device):
    blocks = snippets("docs/packed-weights.md", "assert ")
    assert blocks
    for block in blocks:
        exec(block, {"torch": torch, "cutlass_ops": cutlass_ops, "device": device})
