"""The kernel of `ops.delta_rule`. The columns of a head's state are independent, so one warp keeps a few in registers.

It takes the tokens in order, and loads each one while it works on the one before.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from cutlass_ops.kernels.portable import program


@dataclass(frozen=True)
class Form:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    rows: int  # the key size, rounded up to a power of two
    columns: int = 8
    warps: int = 1
    stages: int = 1


def launch(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, counts: Tensor, state: Tensor, out: Tensor
) -> None:
    """All are contiguous, and `state` is updated in place."""
    batch, tokens, heads, value_size = v.shape
    form = Form(heads, k.shape[2], k.shape[3], value_size, triton.next_power_of_2(k.shape[3]))
    programs = batch * heads * triton.cdiv(value_size, form.columns)
    program.run(cutlass_ops_delta_rule, v.device, programs, form, q, k, v, decay, beta, counts, state, out, tokens)


@triton.jit
def cutlass_ops_delta_rule(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, beta: tl.tensor, counts: tl.tensor, state: tl.tensor,
    out: tl.tensor, tokens: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (form.value_size + form.columns - 1) // form.columns
    index = (tl.program_id(0) // blocks).to(tl.int64)
    sequence, head = index // form.heads, index % form.heads
    row, column = tl.arange(0, form.rows), tl.program_id(0) % blocks * form.columns + tl.arange(0, form.columns)
    has_column = column < form.value_size
    exists = has_column[:, None] & (row < form.key_size)[None, :]
    state += (index * form.key_size + row[None, :]) * form.value_size + column[:, None]
    memory = tl.load(state, exists, 0.0)

    end = (sequence + 1) * tokens
    token = end - tl.minimum(tl.load(counts + sequence), tokens)
    query, key, value, kept, rate = _token(q, k, v, decay, beta, token, end, head, row, column, form)
    while token < end:
        coming = _token(q, k, v, decay, beta, token + 1, end, head, row, column, form)
        memory *= kept
        correction = (value - tl.sum(memory * key, 1, keep_dims=True)) * rate
        memory += correction * key
        answer = tl.sum(memory * query, 1, keep_dims=True)
        tl.store(out + (token * form.heads + head) * form.value_size + column[:, None], answer, has_column[:, None])
        query, key, value, kept, rate = coming
        token += 1
    tl.store(state, memory, exists)


@triton.jit
def _token(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, beta: tl.tensor, token: tl.tensor, end: tl.tensor,
    head: tl.tensor, row: tl.tensor, column: tl.tensor, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns the query and key as rows, the value as a column, the decay and beta. From `end` on, they are zeros."""
    exists, place = token < end, token * form.heads + head
    in_key = place // (form.heads // form.key_heads) * form.key_size + row[None, :]
    has_row = exists & (row < form.key_size)[None, :]
    value = tl.load(v + place * form.value_size + column[:, None], exists & (column < form.value_size)[:, None], 0.0)
    query, key = tl.load(q + in_key, has_row, 0.0), tl.load(k + in_key, has_row, 0.0)
    return query, key, value, tl.load(decay + place, exists, 0.0), tl.load(beta + place, exists, 0.0)
