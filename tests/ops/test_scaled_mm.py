import math

import pytest
import torch

import cutlass_ops
from tests.card import on_hopper_tensor_cores
from tests.helpers import (
    ACTIVATIONS,
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_differs,
    assert_matches,
    bits,
    capture,
    case_name,
    check_scaled_mm,
    poison,
    restride,
    same_bits,
    scaled_mm_inputs,
    scaled_mm_oracle,
)

# Few rows take the kernel with swapped operands, and many the persistent one. Each new combination of dtypes and
# optional arguments compiles both, so most tests stay with these shapes and with no option or all of them.
N, K = 272, 528
few_and_many_rows = pytest.mark.parametrize("m", [7, 300], ids="m={}".format)
both_modes = pytest.mark.parametrize("fast_accum", [False, True], ids=["exact", "fast"])
EPILOGUE = dict(bias=BF16, activation="silu", residual=BF16)


@few_and_many_rows
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(fast_accum=True),
        dict(a=E5M2),
        dict(b=E5M2, fast_accum=True),
        dict(a=E5M2, b=E5M2),
        dict(scale_a="tensor"),
        dict(scale_b="tensor"),
        dict(scale_a="tensor", scale_b="tensor"),
        dict(out_dtype=FP32),
        dict(out_dtype=FP16, bias=BF16, residual=FP32),
        dict(out_dtype=E4M3, out_scale=0.02),
        dict(out_dtype=E5M2, out_scale=0.02),
        dict(bias=FP32),
        dict(bias=FP16, residual=FP16, out_scale=3),
        EPILOGUE,
    ],
    ids=case_name,
)
def test_matches_float64(device, m, options):
    inputs = scaled_mm_inputs(m, N, K, device, **options)
    guarded = check_scaled_mm(inputs)
    out = cutlass_ops.scaled_mm(**inputs)
    assert out.is_contiguous()
    assert same_bits(out, guarded)


@few_and_many_rows
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_is_as_exact_as_fp32_and_unlike_the_others(device, m, activation):
    inputs = scaled_mm_inputs(m, N, K, device, integers=True, activation=activation, out_dtype=FP32)
    inputs["scale_a"][-1] *= 200  # Far into both tails, where exp overflows.
    out = check_scaled_mm(inputs)
    for other in {None, *ACTIVATIONS} - {activation}:
        assert_differs(out, scaled_mm_oracle(**inputs | {"activation": other}))


@few_and_many_rows
@pytest.mark.parametrize("name", ["a", "b", "scale_a", "scale_b", "bias", "residual", "out_scale"])
def test_each_tensor_changes_the_result(device, m, name):
    options = dict(bias=FP16, residual=FP16)
    inputs = scaled_mm_inputs(m, N, K, device, **options, out_scale=3)
    other = scaled_mm_inputs(m, N, K, device, **options, out_scale=2, seed=1)
    out = check_scaled_mm(inputs | {name: other[name]})
    assert_differs(out, scaled_mm_oracle(**inputs))


@pytest.mark.parametrize(
    "m, n, k",
    [
        (1, 1, 1),
        (1, 4096, 4096),
        (3, 5, 7),
        (16, 1, 256),
        (17, 250, 1368),
        (33, 1000, 16),
        (63, 129, 2049),
        (64, 64, 8192),
        (65, 127, 144),
        (129, 8, 1368),
        (257, 513, 1),
        (1001, 1027, 400),
        (2500, 2056, 272),
    ],
    ids=str,
)
def test_any_size(device, m, n, k):
    check_scaled_mm(scaled_mm_inputs(m, n, k, device, integers=True, **EPILOGUE))


@pytest.mark.parametrize("m, n, k", [(0, 32, 64), (5, 0, 64), (0, 0, 0), (5, 32, 0), (300, N, 0)], ids=str)
def test_zero_sizes(device, m, n, k):
    inputs = scaled_mm_inputs(m, n, k, device, **EPILOGUE)
    assert same_bits(cutlass_ops.scaled_mm(**inputs), check_scaled_mm(inputs))


@pytest.mark.parametrize("size", [16, 256], ids="m=n={}".format)
def test_row_and_column_scales_are_not_swapped(device, size):
    inputs = scaled_mm_inputs(size, size, K, device)
    swapped = inputs | {"scale_a": inputs["scale_b"].T, "scale_b": inputs["scale_a"].T}
    assert_differs(check_scaled_mm(inputs), scaled_mm_oracle(**swapped))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1)], ids=str)
def test_one_scale_may_have_any_rank(device, shape):
    inputs = scaled_mm_inputs(7, N, K, device, scale_a="tensor", scale_b="tensor", out_dtype=E4M3, out_scale=0.02)
    inputs |= {name: inputs[name].view(shape) for name in ("scale_a", "scale_b", "out_scale")}
    assert_matches(cutlass_ops.scaled_mm(**inputs), scaled_mm_oracle(**inputs))


VIEWS = {
    "a-column-major": lambda x: restride(x, (1, len(x))),
    "a-padded-rows": lambda x: restride(x, (K + 48, 1)),
    "a-odd-row-stride": lambda x: restride(x, (K + 3, 1)),
    "a-every-other-column": lambda x: restride(x, (2 * K, 2)),
    "a-misaligned": lambda x: restride(x, offset=1),
    "a-broadcast-row": lambda x: x[:1].expand_as(x),
    "b-row-major": lambda x: restride(x, (N, 1)),
    "b-padded-columns": lambda x: restride(x, (1, K + 48)),
    "b-odd-column-stride": lambda x: restride(x, (1, K + 8)),
    "b-misaligned": lambda x: restride(x, offset=8),
    "b-broadcast-column": lambda x: x[:, :1].expand_as(x),
    "scale_a-strided": lambda x: restride(x, (3, 1), offset=1),
    "scale_a-broadcast": lambda x: x[:1].expand_as(x),
    "scale_b-strided": lambda x: restride(x, (1, 2)),
    "scale_b-misaligned": lambda x: restride(x, offset=1),
    "scale_b-broadcast": lambda x: x[:, :1].expand_as(x),
    "bias-strided": lambda x: restride(x, (2,)),
    "bias-misaligned": lambda x: restride(x, offset=1),
    "bias-one-row": lambda x: x[None],
    "residual-column-major": lambda x: restride(x, (1, len(x))),
    "residual-padded-rows": lambda x: restride(x, (N + 8, 1)),
    "residual-odd-row-stride": lambda x: restride(x, (N + 1, 1)),
    "residual-misaligned": lambda x: restride(x, offset=1),
    "residual-broadcast-row": lambda x: x[:1].expand_as(x),
    "residual-broadcast-column": lambda x: x[:, :1].expand_as(x),
}


@few_and_many_rows
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_does_not_reuse_the_kernel_of_the_fast_layout_wrongly(device, m, view):
    inputs = scaled_mm_inputs(m, N, K, device, integers=True, **EPILOGUE)
    name = view.split("-")[0]
    check_scaled_mm(inputs)
    check_scaled_mm(inputs | {name: VIEWS[view](inputs[name])})
    check_scaled_mm(inputs)


@few_and_many_rows
def test_padding_after_an_odd_k_is_not_read(device, m):
    inputs = scaled_mm_inputs(m, N, 1368, device, integers=True, **EPILOGUE)
    check_scaled_mm(inputs | {"a": restride(inputs["a"], (1376, 1)), "b": restride(inputs["b"], (1, 1376))})


def test_a_dimension_of_size_one_may_have_any_stride(device):
    inputs = scaled_mm_inputs(1, N, K, device, integers=True, **EPILOGUE)
    strides = {"a": (3, 1), "scale_a": (5, 7), "scale_b": (3, 1), "residual": (1, 1)}
    check_scaled_mm(inputs | {name: restride(inputs[name], new) for name, new in strides.items()}, out_strides=(1, 1))


@few_and_many_rows
@pytest.mark.parametrize("row_stride, offset", [(N + 8, 0), (N + 1, 0), (N, 1)], ids=["padded", "odd", "misaligned"])
def test_output_view(device, m, row_stride, offset):
    inputs = scaled_mm_inputs(m, N, K, device, integers=True, **EPILOGUE)
    check_scaled_mm(inputs, out_strides=(row_stride, 1), out_offset=offset)


def _ones_after_256(m, device):
    a, b = torch.ones(m, 16384), torch.ones(N, 16384)
    a[:, 0] = b[:, 0] = 256
    one = torch.ones((), device=device)
    return a.to(E4M3).to(device), b.to(E4M3).to(device).T, one, one


@few_and_many_rows
def test_exact_accumulation_keeps_small_terms(device, m):
    out = cutlass_ops.scaled_mm(*_ones_after_256(m, device), out_dtype=FP32)
    assert (out - 81919).abs().max() <= 128


@pytest.mark.gpu
@on_hopper_tensor_cores
def test_fast_accum_changes_the_result(cuda):
    operands = _ones_after_256(300, cuda)
    assert (cutlass_ops.scaled_mm(*operands, fast_accum=True) < cutlass_ops.scaled_mm(*operands)).all()


@few_and_many_rows
@both_modes
def test_long_sum(device, m, fast_accum):
    check_scaled_mm(scaled_mm_inputs(m, N, 14336, device, fast_accum=fast_accum))


@few_and_many_rows
@pytest.mark.parametrize("out_dtype", [E4M3, E5M2], ids=case_name)
def test_fp8_output_saturates(device, m, out_dtype):
    largest = torch.finfo(out_dtype).max
    out = check_scaled_mm(scaled_mm_inputs(m, N, K, device, out_dtype=out_dtype, out_scale=1 / largest)).float()
    assert (out.min(), out.max()) == (-largest, largest)


@few_and_many_rows
def test_a_row_of_zeros_with_a_zero_scale_gives_zeros(device, m):
    inputs = scaled_mm_inputs(m, N, K, device)
    bits(inputs["a"])[2] = 0
    inputs["scale_a"][2] = 0
    assert (check_scaled_mm(inputs)[2] == 0).all()


@few_and_many_rows
@pytest.mark.parametrize(
    "options", [{}, dict(activation="relu", out_dtype=FP32), dict(out_dtype=E4M3, out_scale=0.02)], ids=case_name
)
def test_nan_reaches_its_own_row_and_no_other(device, m, options):
    inputs = scaled_mm_inputs(m, N, K, device, **options)
    is_bad = torch.arange(m, device=device) == 3
    out = cutlass_ops.scaled_mm(**inputs | {"a": poison(inputs["a"], is_bad[:, None])})
    assert torch.equal(out.float().isnan(), is_bad[:, None].expand(m, N))
    assert_matches(out[4:], scaled_mm_oracle(**inputs)[4:])


@few_and_many_rows
@pytest.mark.parametrize("name", ["a", "b", "residual"])
def test_input_offsets_past_2_to_the_31(device, m, name):
    inputs = scaled_mm_inputs(m, N, K, device, integers=True, **EPILOGUE)
    rows = inputs[name].T if name == "b" else inputs[name]
    stride = math.ceil(2**31 / (len(rows) - 2) / 16) * 16
    spread = torch.empty_strided(rows.shape, (stride, 1), dtype=rows.dtype, device=device).copy_(rows)
    check_scaled_mm(inputs | {name: spread.T if name == "b" else spread})


@pytest.mark.gpu
@pytest.mark.parametrize("m, n", [(65600, 32768), (128 * 65540, 16)], ids=["output-past-2^31", "tiles-past-65535"])
def test_huge_output(cuda, m, n):
    period = 20
    inputs = scaled_mm_inputs(period, n, 32, cuda, integers=True)
    repeated = {name: bits(inputs[name]).repeat(m // period, 1).view(inputs[name].dtype) for name in ("a", "scale_a")}
    out = cutlass_ops.scaled_mm(**inputs | repeated).view(m // period, period, n)
    assert_matches(out.amin(0), scaled_mm_oracle(**inputs))
    assert_matches(out.amax(0), scaled_mm_oracle(**inputs))


@pytest.mark.gpu
@few_and_many_rows
@pytest.mark.parametrize("name", ["a", "b"])
def test_waits_for_the_kernel_that_writes_its_operand(cuda, m, name):
    """Back-to-back launches overlap, and the earlier one may be the writer of the weights."""
    inputs = scaled_mm_inputs(m, N, K, cuda)
    writer = scaled_mm_inputs(m if name == "a" else N, K, 8192, cuda, out_dtype=E4M3, out_scale=1, seed=1)

    def chain():
        written = cutlass_ops.scaled_mm(**writer)
        operand = {name: written if name == "a" else written.T}
        return operand, cutlass_ops.scaled_mm(**inputs | operand)

    graph, (operand, out) = capture(chain)
    for _ in range(5):
        writer["scale_a"].mul_(-1.1)
        graph.replay()
        assert_matches(out, scaled_mm_oracle(**inputs | operand))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 300], ids="m={}".format)
def test_weights_are_not_copied(cuda, m):
    n, k = 4096, 32768
    inputs = scaled_mm_inputs(m, n, 16, cuda)
    inputs |= {"a": torch.ones(m, k, device=cuda).to(E4M3), "b": torch.ones(n, k, device=cuda).to(E4M3).T}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = cutlass_ops.scaled_mm(**inputs)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 64 * 2**20 < inputs["b"].nbytes
