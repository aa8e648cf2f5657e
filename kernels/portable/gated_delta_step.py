"""The kernel of `ops.gated_delta_step`. A head's whole state is in registers, and is read and written once.

One program takes a key head and then each of its value heads, because they share the channels of the query and the
key, whose convolution state moves in place. It loads each value head while it works on the one before.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.common.delta_net import StepRequest
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.arithmetic import follow, narrow, to_fp32
from cutlass_ops.kernels.portable.attend.tensors import at
from cutlass_ops.kernels.runtime.layout import has_aligned_rows
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target

_STATE_A_WARP = 2048  # 64 registers of each thread, and as many for the next head
_MAX_WARPS = 8


@dataclass(frozen=True)
class StepForm:
    key_heads: int
    ratio: int  # value heads for each key head
    key_size: int
    value_size: int
    taps: int
    rows: int  # this and the next two are those three sizes, rounded up to powers of two
    columns: int
    window: int
    has_bias: bool
    is_aligned: bool  # The state's rows are contiguous, and whole runs of 16 bytes.
    is_dependent: bool
    warps: int
    stages: int = 1


def launch(plan: Plan, request: StepRequest) -> None:
    state, (_, channels, taps) = request.state, request.conv_state.shape
    batch, heads, key_size, value_size = state.shape
    key_heads = (channels - heads * value_size) // (2 * key_size)
    rows, columns, window = map(triton.next_power_of_2, (key_size, value_size, taps))
    is_aligned = state.stride(3) == 1 and value_size % 4 == 0 and has_aligned_rows(state)
    form = StepForm(
        key_heads, heads // key_heads, key_size, value_size, taps, rows, columns, window,
        has_bias=request.conv_bias is not None, is_aligned=is_aligned, is_dependent=plan.target.arch == "sm90",
        warps=_warps(key_size, value_size),
    )  # fmt: skip
    tensors, numbers = map(program.strided, request[:-3]), map(float, request[-3:])
    program.launch(plan, cutlass_ops_gated_delta_step, batch * key_heads, form, *tensors, *numbers)


def describe(target: Target, key_size: int, value_size: int) -> str:
    return f"portable_gated_delta_step_{key_size}x{value_size}_{_warps(key_size, value_size)}warps"


def loses_to_stock(target: Target, key_size: int, value_size: int) -> str | None:
    if target.arch != "sm90":
        return "the kernel is tuned for Hopper alone"
    if _padded(key_size, value_size) > _MAX_WARPS * _STATE_A_WARP:
        return "stock is faster on a head whose state does not fit the registers"
    return None


def _padded(key_size: int, value_size: int) -> int:
    return triton.next_power_of_2(key_size) * triton.next_power_of_2(value_size)


def _warps(key_size: int, value_size: int) -> int:
    return min(max(_padded(key_size, value_size) // _STATE_A_WARP, 1), _MAX_WARPS)


@triton.jit
def cutlass_ops_gated_delta_step(
    out: Strided, x: Strided, conv_state: Strided, conv_weight: Strided, conv_bias: Strided, state: Strided,
    dt: Strided, dt_bias: Strided, a_log: Strided, beta: Strided, gate: Strided, norm_weight: Strided,
    scale: tl.tensor, eps: tl.tensor, qk_eps: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    follow(form)
    sequence, key_head = tl.program_id(0) // form.key_heads, tl.program_id(0) % form.key_heads
    row, column = tl.arange(0, form.rows), tl.arange(0, form.columns)
    has_row, has_column = row < form.key_size, column < form.value_size
    convolution, gates = (x, conv_state, conv_weight, conv_bias), (dt, dt_bias, a_log, beta, gate)

    coming = _value_head(convolution, gates, state, sequence, key_head * form.ratio, form)
    weight = to_fp32(tl.load(at(norm_weight, column), has_column, 0.0))
    query_channel = key_head * form.key_size + row
    key_channel = query_channel + form.key_heads * form.key_size
    query_window, query = _convolved(convolution, sequence, query_channel, has_row, 0, form)
    key_window, key = _convolved(convolution, sequence, key_channel, has_row, 0, form)
    query = tl.where(has_row, query * (scale * tl.rsqrt(tl.sum(query * query) + qk_eps)), 0.0)[:, None]
    key = tl.where(has_row, key * tl.rsqrt(tl.sum(key * key) + qk_eps), 0.0)[:, None]

    for index in tl.static_range(form.ratio):
        head = key_head * form.ratio + index
        memory, value_window, value, decay, rate, opened = coming
        if index + 1 < form.ratio:
            coming = _value_head(convolution, gates, state, sequence, head + 1, form)
        memory *= decay
        memory += key * ((value[None, :] - tl.sum(memory * key, 0, keep_dims=True)) * rate)
        answer = tl.sum(memory * query, 0)

        tl.debug_barrier()  # A thread overwrites what others have read.
        pointers, exists = _state_of(state, sequence, head, form)
        tl.store(pointers, memory, exists)
        _store_window(conv_state, value_window, sequence, _value_channels(head, form), has_column, 1, form)
        if index == 0:
            _store_window(conv_state, query_window, sequence, query_channel, has_row, 0, form)
            _store_window(conv_state, key_window, sequence, key_channel, has_row, 0, form)

        answer *= tl.rsqrt(tl.sum(answer * answer) / form.value_size + eps) * weight * opened
        tl.store(at(out, sequence, head, column), narrow(answer, out.address.dtype.element_ty), has_column)


@triton.jit
def _value_head(
    convolution: tl.tuple, gates: tl.tuple, state: Strided, sequence: tl.tensor, head: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    """Returns the state, the convolution's window, the value, the decay, the rate, and the output's gate."""
    dt, dt_bias, a_log, beta, gate = gates
    column = tl.arange(0, form.columns)
    pointers, exists = _state_of(state, sequence, head, form)
    memory = tl.load(pointers, exists, 0.0)
    step = to_fp32(tl.load(at(dt, sequence, head))) + to_fp32(tl.load(at(dt_bias, head)))
    log_speed, logit = to_fp32(tl.load(at(a_log, head))), to_fp32(tl.load(at(beta, sequence, head)))
    opened = to_fp32(tl.load(at(gate, sequence, head, column), column < form.value_size, 0.0))
    window, value = _convolved(convolution, sequence, _value_channels(head, form), column < form.value_size, 1, form)
    decay = tl.exp(-tl.exp(log_speed) * _softplus(step))
    return memory, window, value, decay, _sigmoid(logit), opened * _sigmoid(opened)


@triton.jit
def _state_of(state: Strided, sequence: tl.tensor, head: tl.tensor, form: tl.constexpr) -> tl.tuple:
    row, column = tl.arange(0, form.rows), tl.arange(0, form.columns)[None, :]
    starts = at(state, sequence, head, row)[:, None]
    if form.is_aligned:
        pointers = tl.multiple_of(starts, [16, 16]) + column
    else:
        pointers = starts + column.to(tl.int64) * state.stride3
    return pointers, (row[:, None] < form.key_size) & (column < form.value_size)


@triton.jit
def _value_channels(head: tl.tensor, form: tl.constexpr) -> tl.tensor:
    return 2 * form.key_heads * form.key_size + head * form.value_size + tl.arange(0, form.columns)


@triton.jit
def _convolved(
    convolution: tl.tuple, sequence: tl.tensor, channel: tl.tensor, exists: tl.tensor, axis: tl.constexpr,
    form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns the channels' last inputs along `axis`, the new one included, and the SiLU of their convolution.

    If the result were then broadcast along the same axis, Triton would move the whole state into the window's layout.
    """
    x, conv_state, conv_weight, conv_bias = convolution
    tap, each, has_each = _window_of(channel, exists, axis, form)
    is_old = tap < form.taps - 1
    sources = tl.where(is_old, at(conv_state, sequence, each, tap + 1), at(x, sequence, each))
    window = tl.load(sources, has_each, 0.0)
    weights = tl.load(at(conv_weight, each, tap), has_each, 0.0)
    total = tl.sum(to_fp32(window) * to_fp32(weights), axis)
    if form.has_bias:
        total += to_fp32(tl.load(at(conv_bias, channel), exists, 0.0))
    return window, total * _sigmoid(total)


@triton.jit
def _store_window(
    conv_state: Strided, window: tl.tensor, sequence: tl.tensor, channel: tl.tensor, exists: tl.tensor,
    axis: tl.constexpr, form: tl.constexpr,
) -> None:  # fmt: skip
    tap, each, has_each = _window_of(channel, exists, axis, form)
    tl.store(at(conv_state, sequence, each, tap), window, has_each)


@triton.jit
def _window_of(channel: tl.tensor, exists: tl.tensor, axis: tl.constexpr, form: tl.constexpr) -> tl.tuple:
    tap = tl.expand_dims(tl.arange(0, form.window), 1 - axis)
    return tap, tl.expand_dims(channel, axis), tl.expand_dims(exists, axis) & (tap < form.taps)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + small)` would lose the small term's last bits, where its series loses none."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1 / 16, series, tl.log(1 + small))
