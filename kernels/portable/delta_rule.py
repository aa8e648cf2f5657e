"""The kernels of `ops.delta_rule`, which take a sequence in chunks, so that the tensor cores do the work.

Within a chunk, each token's correction depends on those before it through a triangular system that is the same for any
state. The first kernel solves it, for all chunks at once. The second carries the state from chunk to chunk.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.arithmetic import bound

_CHUNK_BITS = 5


@dataclass(frozen=True)
class Form:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    rows: int  # the key size, rounded up to a power of two
    exact: bool
    columns: int = 16  # of a head's state, in one program; they are independent
    chunk: int = 1 << _CHUNK_BITS
    levels: int = _CHUNK_BITS
    warps: int = 4
    stages: int = 2


def launch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, counts: Tensor, state: Tensor, out: Tensor, exact: bool
) -> None:
    """All are contiguous and aligned, and `state` is updated in place."""
    batch, tokens, heads, value_size = v.shape
    form = Form(heads, k.shape[2], k.shape[3], value_size, max(triton.next_power_of_2(k.shape[3]), 16), exact)
    chunks = triton.cdiv(tokens, form.chunk)
    records = v.new_empty(batch, heads, chunks, 2 * form.chunk + 2, form.chunk)
    shared = q, k, counts, records, tokens
    program.run(cutlass_ops_delta_chunks, v.device, batch * heads * chunks, form, *shared, g, beta)
    programs = batch * heads * triton.cdiv(value_size, form.columns)
    program.run(cutlass_ops_delta_rule, v.device, programs, form, *shared, v, state, out)


@triton.jit
def cutlass_ops_delta_chunks(
    q: tl.tensor, k: tl.tensor, counts: tl.tensor, records: tl.tensor, tokens: tl.tensor, g: tl.tensor,
    beta: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a chunk's record. One square turns its errors into corrections, and the other those into outputs."""
    index, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, form.chunk)
    place, exists = _places(counts, index // chunks, index % chunks, tokens, form)
    query, key = _keys(q, place, exists, form), _keys(k, place, exists, form)
    rate, steps = tl.load(beta + place, exists, 0.0), tl.load(g + place, exists, 0.0)
    fall = tl.cumsum(steps, 0)
    i, j = tl.arange(0, form.chunk)[:, None], tl.arange(0, form.chunk)[None, :]
    decay = tl.exp(tl.where(i >= j, fall[:, None] - fall[None, :], -float("inf")))
    system = tl.where(i > j, _dot(key, key.T, form) * decay * rate[:, None], 0.0)

    # Blocks on the diagonal double at each level. A series in the powers of `system` would cancel when keys repeat.
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -system, 0.0))
    for level in tl.static_range(1, form.levels):
        rounded, corner = _rounded(inverse, form), _rounded(tl.where((i ^ j) >> level == 1, system, 0.0), form)
        inverse -= _dot(_rounded(_dot(rounded, corner, form), form), rounded, form)
    solver, mixer, decays = _record(records, index, form)
    tl.store(solver, _rounded(inverse * rate[None, :], form))
    tl.store(mixer, _rounded(_dot(query, key.T, form) * decay, form))
    tl.store(decays + tl.arange(0, form.chunk), tl.exp(fall))
    tl.store(decays + form.chunk + tl.arange(0, form.chunk), tl.exp(tl.cumsum(steps, 0, reverse=True) - steps))


@triton.jit
def cutlass_ops_delta_rule(
    q: tl.tensor, k: tl.tensor, counts: tl.tensor, records: tl.tensor, tokens: tl.tensor, v: tl.tensor,
    state: tl.tensor, out: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    """The state is transposed, so that it is the operand that stays in registers, and no two warps hold one part."""
    blocks: tl.constexpr = (form.value_size + form.columns - 1) // form.columns
    index = (tl.program_id(0) // blocks).to(tl.int64)
    row = tl.arange(0, form.rows)[None, :]
    column = (tl.program_id(0) % blocks * form.columns + tl.arange(0, form.columns))[:, None]
    has_entry = (row < form.key_size) & (column < form.value_size)
    state += index * form.key_size * form.value_size
    memory = tl.load(state + (row * form.value_size + column), has_entry, 0.0)

    for chunk in range(bound(tl.cdiv(tl.minimum(tl.load(counts + index // form.heads), tokens), form.chunk))):
        place, exists = _places(counts, index, chunk, tokens, form)
        entries, has_value = place[None, :] * form.value_size + column, exists[None, :] & (column < form.value_size)
        query, key = _keys(q, place, exists, form), _keys(k, place, exists, form)
        solver, mixer, decays = _record(records, index * tl.cdiv(tokens, form.chunk) + chunk, form)
        value, token = tl.load(v + entries, has_value, 0.0), tl.arange(0, form.chunk)[None, :]
        kept, to_end = tl.load(decays + token), tl.load(decays + form.chunk + token)

        rounded = _rounded(memory, form)
        recalled, answer = _dot(rounded, key.T, form), _dot(rounded, query.T, form)
        correction = _dot(_rounded(value - kept * recalled, form), tl.load(solver).T, form)
        tl.store(out + entries, _dot(_rounded(correction, form), tl.load(mixer).T, form, kept * answer), has_value)
        memory = _dot(_rounded(correction * to_end, form), key, form, memory * tl.load(decays + form.chunk - 1))
    tl.store(state + (row * form.value_size + column), memory, has_entry)


@triton.jit
def _places(counts: tl.tensor, index: tl.tensor, chunk: tl.tensor, tokens: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Returns where one head's tokens of a chunk are in `[B, T, H]`, and which exist. Chunks start past the padding."""
    sequence = index // form.heads
    token = tokens - tl.minimum(tl.load(counts + sequence), tokens) + chunk * form.chunk + tl.arange(0, form.chunk)
    return (sequence * tokens + token) * form.heads + index % form.heads, token < tokens


@triton.jit
def _keys(keys: tl.tensor, place: tl.tensor, exists: tl.tensor, form: tl.constexpr) -> tl.tensor:
    alignment: tl.constexpr = 4 if form.key_size % 4 else 16
    starts = (keys + place // (form.heads // form.key_heads) * form.key_size)[:, None]
    row = tl.arange(0, form.rows)[None, :]
    return tl.load(tl.multiple_of(starts, [alignment, alignment]) + row, exists[:, None] & (row < form.key_size), 0.0)


@triton.jit
def _record(records: tl.tensor, index: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Returns pointers to the two squares, and to the decays: from the chunk's start to each token, and on from it."""
    start, size = records + index * (2 * form.chunk + 2) * form.chunk, form.chunk * form.chunk
    rows = (start + tl.arange(0, form.chunk) * form.chunk)[:, None]
    square = tl.multiple_of(rows, [16, 16]) + tl.arange(0, form.chunk)[None, :]
    return square, square + size, start + 2 * size


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, form: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, acc, input_precision="tf32x3" if form.exact else "tf32")


@triton.jit
def _rounded(x: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """Rounds to TF32, where the tensor cores would cut. An integer addition could turn a NaN into 0."""
    if form.exact:
        return x
    else:
        half = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True) * (1 / 2048)
        return ((x + half).to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
