"""Inductor's kernels in a graph that we changed."""

import re

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.test_operators import realize

import cutlass_ops


@config.patch({"triton.persistent_reductions": False, "inplace_buffers": False})
def test_a_kernel_waits_before_it_reads_back_what_it_stored():
    """Else its warps race, as they did over the sum of Mixtral's experts before a norm."""

    def layer(x, weight):
        hidden = realize(F.linear(x, weight).float().sin())
        return hidden * hidden.square().mean(-1, keepdim=True).rsqrt()

    report = cutlass_ops.explain(layer, torch.randn(2, 64).bfloat16(), torch.randn(256, 64).bfloat16(), target="sm90")

    between = re.search(r"tl\.store\((out_ptr\d+) (.*?)tl\.load\(\1 ", report.code, re.DOTALL)
    assert report.rewrites and between[2].count("tl.debug_barrier()") == 1
