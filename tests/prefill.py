"""Inputs, the float64 oracle and the check for `attention`.

    check_prefill(prefill_inputs("cuda", queries=129, lengths=[300, 140], page_size=16, causal=True))
    check_prefill(prefill_inputs("cuda", bias=BF16, bias_shape=(1, 4, 150, 300), dropout_p=0.1))

`check_prefill` takes `run=`, a stand-in for the op's `run_into`, and `out_strides=`.
"""

import torch

from cutlass_ops.ops.attend.dropout import keep_mask
from cutlass_ops.ops.operator import OPERATORS
from tests.helpers import attention_inputs, attention_oracle, check_attention

run_into = OPERATORS["attention"].run_into


def prefill_inputs(
    device, *, batch=None, heads=4, kv_heads=2, queries=150, capacity=300, lengths=None, bias=None, bias_shape=None,
    seed=0, **options,
):  # fmt: skip
    """The arguments of `torch.ops.cutlass_ops.attention`, which with `dropout_p` include a seed.

    `bias` is a dtype, and drops about a third of the keys. The rest is as in `attention_inputs`: `head_size`, `dtype`,
    `page_size` and `index_dtype`; NaN lies past each length and in unused pages; other options pass through.
    """
    if batch is None and lengths is None:
        batch = 2
    sizes = dict(batch=batch, heads=heads, kv_heads=kv_heads, queries=queries, capacity=capacity, lengths=lengths)
    inputs = attention_inputs(device, mask=bias, mask_shape=bias_shape, seed=seed, **sizes, **options)
    if bias is not None:
        inputs["bias"] = inputs.pop("mask")
    if options.get("dropout_p"):
        inputs["seed"] = torch.tensor([-0x1234_5678_1ABC_DEF1 + seed], device=device)  # Both words have their top bit.
    return inputs


def prefill_oracle(q, k, v, bias=None, causal=False, dropout_p=0.0, seed=None, page_table=None, **options):
    """The expected output and log-sum-exp. The keep-mask is the package's, which has tests of its own."""
    factors = None
    if dropout_p:
        capacity = k.shape[2] * (1 if page_table is None else page_table.shape[1])
        factors = keep_mask(seed, (*q.shape[:3], capacity), dropout_p).double() / ((1 - dropout_p) or 1)
    return attention_oracle(q, k, v, mask=bias, causal=causal, page_table=page_table, factors=factors, **options)


def check_prefill(inputs, run=run_into, **how):
    """Runs the op into guarded outputs, and judges both. Returns the output and the log-sum-exp."""
    return check_attention(inputs, prefill_oracle, run=run, **how)
