import pytest
import torch

from cutlass_ops import compat
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    INT32,
    assert_matches,
    assert_refused,
    assert_replays_follow,
    blank,
    case_name,
    same_bits,
    scaled_mm_inputs,
    scaled_mm_oracle,
)  # fmt: skip

M = N = 48  # Equal, so that a scale along the wrong axis gives a wrong result rather than an error.
K = 256


def vllm(device, seed=0, **options):
    return scaled_mm_inputs(M, N, K, device, integers=True, seed=seed, **options) | {"out_dtype": BF16}


def asymmetric(device, seed=0):
    return vllm(device, seed, a=INT8, b=INT8, azp="row")


def as_fbgemm(inputs):
    scales = {"x_scale": inputs["scale_a"].flatten(), "w_scale": inputs["scale_b"].T}
    return {"XQ": inputs["a"], "WQ": inputs["b"].T, **scales}


def rowwise(device, seed=0):
    return as_fbgemm(vllm(device, seed))


def listed(device, seed=0):
    sizes = [(5, 48, 256), (0, 16, 128), (70, 32, 64)]
    groups = [as_fbgemm(scaled_mm_inputs(*size, device, integers=True, seed=seed)) for size in sizes]
    return {name: [group[name] for group in groups] for name in groups[0]}


def stacked(device, seed=0, sizes=None):
    inputs = as_fbgemm(scaled_mm_inputs(M, 4 * N, K, device, integers=True, seed=seed))
    sizes = torch.tensor(sizes or [1 + seed, 30, 0, 11], device=device)
    return inputs | {"WQ": inputs["WQ"].view(4, N, K), "w_scale": inputs["w_scale"].view(4, N), "M_sizes": sizes}


CALLS = {
    compat.cutlass_scaled_mm: vllm,
    compat.cutlass_scaled_mm_azp: asymmetric,
    compat.f8f8bf16_rowwise: rowwise,
    compat.f8f8bf16_rowwise_grouped: listed,
    compat.f8f8bf16_rowwise_grouped_stacked: stacked,
}
every_call = pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)


def fbgemm_oracle(XQ, WQ, x_scale, w_scale, bias=None):
    return scaled_mm_oracle(XQ, WQ.T, x_scale.flatten(), w_scale.flatten(), bias)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1)], ids=case_name)
@pytest.mark.parametrize("case", [{}, dict(scale_a="tensor"), dict(a=INT8, b=INT8, scale_b="tensor")], ids=case_name)
def test_vllm_knows_a_vector_by_its_count(device, case, shape):
    inputs = vllm(device, bias=FP16, **case) | {"out_dtype": FP16}
    vectors = [inputs[name].reshape(shape) for name in ("scale_a", "scale_b", "bias")]
    out = compat.cutlass_scaled_mm(inputs["a"].view(4, 12, K), inputs["b"], *vectors[:2], FP16, vectors[2])
    assert (out.shape, out.dtype) == ((4, 12, N), FP16)
    assert_matches(out.view(M, N), scaled_mm_oracle(**inputs))


@pytest.mark.parametrize("size", [(48, 48, 256), (1, 300, 256), (48, 300, 128)], ids=case_name)
def test_vllm_blockwise(device, size):
    inputs = scaled_mm_inputs(*size, device, scale_a="block", scale_b="block", out_dtype=BF16)
    assert_matches(compat.cutlass_scaled_mm(**inputs), scaled_mm_oracle(**inputs))


@pytest.mark.parametrize("azp", ["row", "tensor"])
def test_vllm_zero_point(device, azp):
    inputs = vllm(device, a=INT8, b=INT8, azp=azp, bias=BF16)
    a, b, scale_a, scale_b, bias = (inputs[name] for name in ("a", "b", "scale_a", "scale_b", "bias"))
    sums = b.sum(0, dtype=INT32)
    zero_point = (sums, inputs["azp"].flatten()) if azp == "row" else (sums * inputs["azp"], None)
    out = compat.cutlass_scaled_mm_azp(a, b, scale_a, scale_b.T, BF16, *zero_point, bias)
    assert_matches(out, scaled_mm_oracle(**inputs))


def test_fbgemm_rowwise(device):
    inputs = vllm(device, a=E5M2, bias=FP32)
    XQ, WQ, x_scale, w_scale = as_fbgemm(inputs).values()
    out = compat.f8f8bf16_rowwise(XQ.view(4, 12, K), WQ, x_scale.view(4, 12), w_scale, inputs["bias"], False)
    assert (out.shape, out.dtype) == ((4, 12, N), BF16)
    assert_matches(out.view(M, N), scaled_mm_oracle(**inputs))


def test_fbgemm_lists(device):
    inputs = listed(device)
    for out, *group in zip(compat.f8f8bf16_rowwise_grouped(**inputs), *inputs.values(), strict=True):
        assert_matches(out, fbgemm_oracle(*group))
    assert compat.f8f8bf16_rowwise_grouped([], [], [], []) == []


@pytest.mark.parametrize("sizes", [(1, 30, 0, 17), (0, 5, 7, 0), (9, -4, 2**32 + 1, 3)], ids=case_name)
def test_fbgemm_stacked_takes_sizes(device, sizes):
    inputs = stacked(device, sizes=sizes)
    out, start = compat.f8f8bf16_rowwise_grouped_stacked(**inputs), 0
    for size, weight, scale in zip(sizes, inputs["WQ"], inputs["w_scale"], strict=True):
        rows = slice(start, start := min(start + max(size, 0), M))
        assert_matches(out[rows], fbgemm_oracle(inputs["XQ"][rows], weight, inputs["x_scale"][rows], scale))
    assert (out.shape, out.dtype) == ((M, N), BF16) and not out[start:].any()


@pytest.mark.parametrize(
    ("function", "inputs", "fast"),
    [
        (compat.cutlass_scaled_mm, vllm("cpu"), True),
        (compat.cutlass_scaled_mm, vllm("cpu", scale_a="block", scale_b="block"), False),
        (compat.f8f8bf16_rowwise, rowwise("cpu"), True),
        (compat.f8f8bf16_rowwise, rowwise("cpu") | {"use_fast_accum": False}, False),
        (compat.f8f8bf16_rowwise, rowwise("cpu") | {"use_fast_accum": 0}, False),
        (compat.f8f8bf16_rowwise, rowwise("cpu") | {"use_fast_accum": torch.tensor(1)}, True),
        (compat.f8f8bf16_rowwise_grouped, listed("cpu"), True),
        (compat.f8f8bf16_rowwise_grouped_stacked, stacked("cpu"), True),
    ],
)
def test_the_op_is_given_the_weight_itself_and_the_librarys_accumulation(function, inputs, fast, monkeypatch):
    calls = []
    op = "grouped_mm" if "grouped" in function.__name__ else "scaled_mm"
    monkeypatch.setattr(f"{function.__module__}.{op}", lambda *given, **named: calls.append((given[1], named)))
    function(**inputs)
    ((b, options),), weight = calls, inputs.get("WQ", inputs.get("b"))
    if isinstance(weight, list):
        b, weight = b[0], weight[0]
    assert b.data_ptr() == weight.data_ptr() and b.stride(-2) == 1
    assert options["fast_accum"] is fast


REFUSED = [
    (compat.cutlass_scaled_mm, "b", ValueError, blank(E4M3, N, K)),
    (compat.cutlass_scaled_mm, "scale_a", ValueError, blank(FP32, M, 4)),
    (compat.cutlass_scaled_mm, "scale_b", ValueError, blank(FP32, N - 1)),
    (compat.cutlass_scaled_mm, "bias", ValueError, blank(BF16, 1)),
    (compat.cutlass_scaled_mm, "out_dtype", TypeError, INT32),
    (compat.cutlass_scaled_mm_azp, "a", TypeError, blank(E4M3, M, K)),
    (compat.cutlass_scaled_mm_azp, "azp_adj", TypeError, None),
    (compat.cutlass_scaled_mm_azp, "azp", ValueError, blank(INT32, 1)),
    (compat.f8f8bf16_rowwise, "XQ", TypeError, blank(INT8, M, K)),
    (compat.f8f8bf16_rowwise, "WQ", ValueError, blank(E4M3, K, N)),
    (compat.f8f8bf16_rowwise, "x_scale", ValueError, blank(FP32, M, 2)),
    (compat.f8f8bf16_rowwise, "w_scale", TypeError, blank(BF16, N)),
    (compat.f8f8bf16_rowwise, "use_fast_accum", TypeError, None),
    (compat.f8f8bf16_rowwise_grouped, "WQ", ValueError, []),
    (compat.f8f8bf16_rowwise_grouped, "x_scale", TypeError, blank(FP32, 3)),
    (compat.f8f8bf16_rowwise_grouped_stacked, "w_scale", ValueError, blank(FP32, N)),
    (compat.f8f8bf16_rowwise_grouped_stacked, "M_sizes", ValueError, blank(INT32, 3)),
]


@pytest.mark.parametrize(("function", "name", "error", "value"), REFUSED, ids=[case[1] for case in REFUSED])
def test_errors_use_the_librarys_names(function, name, error, value):
    assert_refused(function, CALLS[function]("cpu") | {name: value}, name, error)


@every_call
def test_traces_whole_with_dynamic_shapes(function):
    inputs = CALLS[function]("cpu")
    out, expected = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)(**inputs), function(**inputs)
    assert same_bits(tuple(out), tuple(expected))


@pytest.mark.gpu
@every_call
def test_a_cuda_graph_follows_new_inputs(cuda, function):
    assert_replays_follow(function, lambda seed: CALLS[function](cuda, seed))
