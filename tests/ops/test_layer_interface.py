"""The ops of a dense layer as functions: their errors and their fakes."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_ops
from tests import layer
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, assert_refused, blank, case_name

M, N, K = 5, 136, 144
CALLS = {
    "mm": ("mm", lambda: layer.mm_inputs(M, N, K, "cpu", bias=BF16, residual=BF16)),
    "dual": ("dual_mm", lambda: layer.dual_inputs(M, N, K, "cpu", batches=((3,), (), (3,)))),
    "dual-fp8": ("dual_mm", lambda: layer.dual_inputs(M, N, K, "cpu", a=E4M3)),
    "dual-block": ("dual_mm", lambda: layer.dual_inputs(M, N, K, "cpu", a=E4M3, scales="block")),
    "merged": ("merged_mm", lambda: layer.merged_inputs(M, (N, 8), K, "cpu")),
    "merged-fp8": ("merged_mm", lambda: layer.merged_inputs(M, (N, 8), K, "cpu", a=E4M3)),
    "quantize": ("quantize", lambda: layer.quantize_inputs((M, K), "cpu", granularity="tensor")),
    "quantize-norm": ("quantize", lambda: layer.quantize_inputs((M, K), "cpu", granularity="block", norm_weight=BF16)),
    "rms_norm": ("rms_norm", lambda: layer.rms_norm_inputs((M, K), "cpu")),
}


def function_and_inputs(call):
    op, make = CALLS[call]
    return getattr(cutlass_ops, op), make()


REFUSALS = [
    ("mm", TypeError, "a", None),
    ("mm", TypeError, "a", blank(FP32, M, K)),
    ("mm", ValueError, "a", blank(BF16, 2, M, K)),
    ("mm", TypeError, "b", blank(FP16, K, N)),
    ("mm", ValueError, "b", blank(BF16, N, K)),
    ("mm", TypeError, "bias", 1.0),
    ("mm", TypeError, "bias", blank(E4M3, N)),
    ("mm", ValueError, "bias", blank(BF16)),
    ("mm", ValueError, "bias", blank(BF16, M, N)),
    ("mm", ValueError, "activation", "tanh"),
    ("mm", TypeError, "activation", torch.relu),
    ("mm", TypeError, "residual", blank(torch.float64, M, N)),
    ("mm", ValueError, "residual", blank(BF16, 1, N)),
    ("dual", TypeError, "a", blank(torch.int8, M, K)),
    ("dual", ValueError, "a", blank(BF16, K)),
    ("dual", TypeError, "b0", blank(E4M3, K, N)),
    ("dual", ValueError, "b0", blank(BF16, K)),
    ("dual", ValueError, "b0", blank(BF16, 2, K, N)),
    ("dual", TypeError, "b1", None),
    ("dual", ValueError, "b1", blank(BF16, K + 1, N)),
    ("dual", ValueError, "b1", blank(BF16, K, N + 1)),
    ("dual", ValueError, "b1", blank(BF16, 2, K, N)),
    ("dual", ValueError, "scale_a", blank(FP32)),
    ("dual", ValueError, "scale_b1", blank(FP32)),
    ("dual", ValueError, "bias0", blank(BF16, 1)),
    ("dual", ValueError, "bias0", blank(BF16, 3, N)),
    ("dual", ValueError, "bias1", blank(BF16, 2, 1, N)),
    ("dual", ValueError, "bias1", blank(BF16, 1, 3, 1, N)),
    ("dual", TypeError, "bias1", blank(torch.int32, N)),
    ("dual", ValueError, "activation", "swiglu"),
    ("dual", TypeError, "out_dtype", E4M3),
    ("dual", TypeError, "out_dtype", "bf16"),
    ("dual", ValueError, "fast_accum", True),
    ("dual-fp8", TypeError, "b0", blank(BF16, K, N)),
    ("dual-fp8", TypeError, "b1", blank(E5M2, K, N)),
    ("dual-fp8", ValueError, "scale_a", None),
    ("dual-fp8", ValueError, "scale_a", blank(FP32, M)),
    ("dual-fp8", ValueError, "scale_a", blank(FP32, 2, M, 1)),
    ("dual-fp8", ValueError, "scale_b0", None),
    ("dual-fp8", TypeError, "scale_b0", blank(BF16, 1, N)),
    ("dual-fp8", TypeError, "scale_b1", 1.0),
    ("dual-fp8", ValueError, "scale_b1", blank(FP32, N, 1)),
    ("dual-fp8", TypeError, "fast_accum", 1),
    ("dual-block", ValueError, "scale_a", blank(FP32, M, 1)),
    ("dual-block", ValueError, "scale_b1", blank(FP32, 1, N)),
    ("dual-block", ValueError, "scale_b1", blank(FP32, 2, 3)),
    ("dual-block", ValueError, "fast_accum", True),
    ("merged", TypeError, "a", blank(FP32, M, K)),
    ("merged", ValueError, "a", blank(BF16, 1, M, K)),
    ("merged", TypeError, "bs", blank(BF16, K, N)),
    ("merged", ValueError, "bs", []),
    ("merged", TypeError, "bs[1]", None),
    ("merged", TypeError, "bs[1]", blank(FP16, K, 8)),
    ("merged", ValueError, "bs[1]", blank(BF16, 8, K)),
    ("merged", ValueError, "scale_a", blank(FP32)),
    ("merged", ValueError, "scales_b", [blank(FP32)] * 2),
    ("merged", ValueError, "biases", [None]),
    ("merged", TypeError, "biases", blank(BF16, N + 8)),
    ("merged", TypeError, "biases[0]", 0.0),
    ("merged", ValueError, "biases[1]", blank(BF16, N)),
    ("merged", TypeError, "out_dtype", E4M3),
    ("merged", ValueError, "fast_accum", True),
    ("merged-fp8", TypeError, "bs[1]", blank(E5M2, K, 8)),
    ("merged-fp8", ValueError, "scale_a", None),
    ("merged-fp8", ValueError, "scale_a", blank(FP32, M, 2)),
    ("merged-fp8", ValueError, "scales_b", None),
    ("merged-fp8", ValueError, "scales_b", [blank(FP32)]),
    ("merged-fp8", TypeError, "scales_b[0]", None),
    ("merged-fp8", TypeError, "scales_b[0]", blank(BF16)),
    ("merged-fp8", ValueError, "scales_b[1]", blank(FP32, 8)),
    ("quantize", TypeError, "x", [1.0]),
    ("quantize", TypeError, "x", blank(E4M3, M, K)),
    ("quantize", ValueError, "x", blank(BF16)),
    ("quantize", TypeError, "dtype", torch.uint8),
    ("quantize", TypeError, "dtype", "row"),
    ("quantize", ValueError, "granularity", "column"),
    ("quantize", TypeError, "granularity", 128),
    ("quantize", ValueError, "norm_weight", blank(BF16, K)),
    ("quantize", ValueError, "eps", 1e-5),
    ("quantize-norm", TypeError, "norm_weight", blank(torch.float64, K)),
    ("quantize-norm", ValueError, "norm_weight", blank(BF16, 1, K)),
    ("quantize-norm", ValueError, "eps", -1e-6),
    ("rms_norm", TypeError, "x", blank(torch.float64, M, K)),
    ("rms_norm", ValueError, "x", blank(BF16)),
    ("rms_norm", TypeError, "weight", None),
    ("rms_norm", ValueError, "weight", blank(BF16, M)),
    ("rms_norm", TypeError, "eps", None),
    ("rms_norm", ValueError, "eps", math.nan),
    ("rms_norm", ValueError, "eps", math.inf),
]


def with_argument(inputs, name, value):
    if not name.endswith("]"):
        return inputs | {name: value}
    inputs[name[:-3]][int(name[-2])] = value
    return inputs


@pytest.mark.parametrize("call, error, name, value", REFUSALS, ids=[f"{row[0]}-{row[2]}" for row in REFUSALS])
def test_bad_input_is_refused_by_name_and_by_the_fake_too(device, call, error, name, value):
    function, inputs = function_and_inputs(call)
    inputs = layer.on(device, with_argument(inputs, name, value))
    assert_refused(function, inputs, name, error)
    with FakeTensorMode() as mode:
        assert_refused(function, tree_map_only(torch.Tensor, mode.from_tensor, inputs), name, error)


@pytest.mark.parametrize("call", ["mm", "dual-fp8", "merged-fp8", "quantize-norm", "rms_norm"])
def test_a_tensor_on_another_device_is_refused(device, call):
    function, inputs = function_and_inputs(call)
    named = {name: x for name, x in inputs.items() if torch.is_tensor(x) and name not in ("a", "x")}
    named |= {f"{name}[1]": x[1] for name, x in inputs.items() if isinstance(x, list)}
    for name, tensor in named.items():
        elsewhere = tensor.to("cpu" if device == "cuda" else "meta")
        assert_refused(function, with_argument(layer.on(device, inputs), name, elsewhere), name, ValueError)


@pytest.mark.parametrize("has_hint", [True, False], ids=["backed", "unbacked"])
@pytest.mark.parametrize("call", CALLS, ids=case_name)
def test_the_fake_adds_no_guard_on_the_rows(call, has_hint):
    function, inputs = function_and_inputs(call)
    real = tree_leaves(function(**inputs))
    env = ShapeEnv()
    with FakeTensorMode(shape_env=env) as mode:
        sizes = mode.from_tensor(torch.empty(M, 3, device="meta"), static_shapes=False).shape
        symbols = dict(zip((M, 3), sizes if has_hint else [env.create_unbacked_symint() for _ in sizes], strict=True))
        for symbol in symbols.values():
            torch._check(symbol >= 0)

        def symbolic(tensor):
            return torch.empty([symbols.get(size, size) for size in tensor.shape], dtype=tensor.dtype)

        fake = tree_leaves(function(**tree_map_only(torch.Tensor, symbolic, inputs)))
        assert [str(x.shape) for x in fake] == [str(symbolic(x).shape) for x in real]
    assert env.guards == []
