"""`grouped_mm` as an op: what it refuses, and how it is traced."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cutlass_ops
from tests import helpers
from tests.grouped import BLOCKWISE, FEW, FORMS, FUSED, INTERLEAVED, grouped_inputs, list_inputs
from tests.helpers import BF16, E4M3, FP16, FP32, blank, case_name, kernels_launched, same_bits

INT32 = torch.int32
LISTED = dict(bias=BF16, activation="silu", gated=True)

# From a device and a factor on the number of rows to the inputs.
CALLS = {
    **{
        form: lambda device, x=1, form=form: grouped_inputs(form, [x * size for size in FEW], device, a=E4M3)
        for form in FORMS
    },
    "fused": lambda device, x=1: grouped_inputs("2Dx3D", [x * size for size in FEW], device, **FUSED),
    "interleaved": lambda device, x=1: grouped_inputs("2Dx3D", [x * size for size in FEW], device, **INTERLEAVED),
    "list": lambda device, x=1: list_inputs([(8 * x, 64, 144), (3 * x, 96, 80)], device, **LISTED),
    "fp8-list": lambda device, x=1: list_inputs([(8 * x, 64, 144), (3 * x, 96, 80)], device, a=E4M3, **LISTED),
    "blockwise": lambda device, x=1: grouped_inputs("2Dx3D", [x * size for size in FEW], device, **BLOCKWISE),
    "blockwise-list": lambda device, x=1: list_inputs([(8 * x, 272, 144), (5 * x, 272, 272)], device, **BLOCKWISE),
}
every_call = pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
both_ops = pytest.mark.parametrize("make", [CALLS["fused"], CALLS["fp8-list"]], ids=["stacked", "list"])


def run(inputs, function=cutlass_ops.grouped_mm):
    return tuple(tree_leaves(function(**inputs)))


@every_call
def test_opcheck(device, make):
    inputs = make(device)
    op = torch.ops.cutlass_ops.grouped_mm.default
    if isinstance(inputs["a"], list):
        op, inputs = torch.ops.cutlass_ops.grouped_mm_list.default, dict(scale_a=[], scale_b=[], bias=[]) | inputs
    if tree_leaves(inputs["a"])[0].dtype == BF16:
        for tensor in tree_leaves([inputs["a"], inputs["b"], inputs["bias"]]):
            tensor.requires_grad_()
    helpers.assert_passes_opcheck(op, inputs)


@every_call
def test_traces_once_for_any_size(make):
    torch.compiler.reset()
    compiled = torch.compile(cutlass_ops.grouped_mm, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for growth in (1, 2, 3):
            inputs = make("cpu", growth)
            assert same_bits(run(inputs, compiled), run(inputs))


@both_ops
@pytest.mark.parametrize("mode", ["autocast", "inference_mode"])
def test_ambient_modes_change_nothing(device, make, mode):
    inputs = make(device)
    with torch.autocast(device, FP16) if mode == "autocast" else torch.inference_mode():
        result = run(inputs)
    assert same_bits(result, run(inputs))


@both_ops
def test_a_forced_family_raises_where_it_cannot_run(make, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "cute")
    with pytest.raises(RuntimeError, match="CUTLASS_OPS_KERNELS is cute, but"):
        run(make("cpu"))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("call, launches", [("fused", 1), ("fp8-list", 2)])
def test_all_groups_take_one_matmul(cuda, call, launches):
    """A list first has its table of groups written."""
    inputs = CALLS[call](cuda)
    run(inputs)
    names = kernels_launched(lambda: run(inputs))
    assert ["cutlass_ops" in name for name in names] == [True] * launches, names


def assert_refused(inputs, name, error):
    helpers.assert_refused(cutlass_ops.grouped_mm, inputs, name, error)


# Three groups and 16 rows, with M = 4 where the rows are not cut, N = 8 and K = 32. The first change is named.
@pytest.mark.parametrize(
    "form, dtype, error, change",
    [
        ("2Dx3D", BF16, TypeError, dict(a=None)),
        ("2Dx3D", BF16, TypeError, dict(a=blank(FP32, 16, 32))),
        ("2Dx3D", BF16, ValueError, dict(a=blank(BF16, 32))),
        ("2Dx3D", BF16, TypeError, dict(b=[blank(BF16, 32, 8)] * 3)),
        ("2Dx3D", BF16, TypeError, dict(b=blank(FP16, 3, 32, 8))),
        ("2Dx3D", BF16, TypeError, dict(b=blank(E4M3, 3, 32, 8))),
        ("2Dx3D", E4M3, TypeError, dict(b=blank(BF16, 3, 32, 8))),
        ("2Dx3D", BF16, ValueError, dict(b=blank(BF16, 3, 8, 32))),
        ("2Dx3D", BF16, ValueError, dict(b=blank(BF16, 1, 3, 32, 8))),
        ("2Dx3D", BF16, ValueError, dict(b=blank(BF16, 3, 32, 7), gated=True)),
        ("3Dx3D", BF16, ValueError, dict(b=blank(BF16, 1, 32, 8))),
        ("2Dx3D", BF16, TypeError, dict(offs=[4, 8, 12])),
        ("2Dx3D", BF16, TypeError, dict(offs=blank(torch.int64, 3))),
        ("2Dx3D", BF16, ValueError, dict(offs=None)),
        ("2Dx3D", BF16, ValueError, dict(offs=blank(INT32, 4))),
        ("3Dx2D", BF16, ValueError, dict(offs=blank(INT32, 2))),
        ("2Dx2D", BF16, ValueError, dict(offs=blank(INT32, 3, 1))),
        ("3Dx3D", BF16, ValueError, dict(offs=blank(INT32, 3))),
        ("2Dx3D", BF16, ValueError, dict(scale_a=blank(FP32, 16))),
        ("2Dx3D", E4M3, ValueError, dict(scale_a=None)),
        ("2Dx3D", E4M3, TypeError, dict(scale_a=1.0)),
        ("2Dx3D", E4M3, TypeError, dict(scale_a=blank(BF16, 16))),
        ("2Dx3D", E4M3, ValueError, dict(scale_a=blank(FP32, 3, 16))),
        ("2Dx3D", E4M3, ValueError, dict(scale_a=blank(FP32, 5), gather=blank(INT32, 5))),
        ("3Dx3D", E4M3, ValueError, dict(scale_a=blank(FP32, 24))),
        ("2Dx2D", E4M3, ValueError, dict(scale_a=blank(FP32, 4))),
        ("2Dx3D", BF16, ValueError, dict(scale_b=blank(FP32, 3, 8))),
        ("2Dx3D", E4M3, ValueError, dict(scale_b=None)),
        ("2Dx3D", E4M3, ValueError, dict(scale_b=blank(FP32, 8))),
        ("2Dx3D", E4M3, ValueError, dict(scale_b=blank(FP32, 8, 3))),
        ("3Dx2D", E4M3, ValueError, dict(scale_b=blank(FP32, 3, 16))),
        ("2Dx3D", BF16, TypeError, dict(bias=blank(INT32, 3, 8))),
        ("2Dx3D", BF16, ValueError, dict(bias=blank(BF16, 8))),
        ("2Dx3D", BF16, ValueError, dict(bias=blank(BF16, 3, 4), gated=True)),
        ("3Dx2D", BF16, ValueError, dict(bias=blank(BF16, 3, 16))),
        ("2Dx2D", BF16, ValueError, dict(bias=blank(BF16, 3, 8))),
        ("2Dx3D", BF16, ValueError, dict(activation="swish")),
        ("2Dx3D", BF16, TypeError, dict(activation=True)),
        ("2Dx3D", BF16, TypeError, dict(gated="silu")),
        ("3Dx2D", BF16, ValueError, dict(gated=True)),
        ("2Dx2D", BF16, ValueError, dict(gated=True)),
        ("2Dx3D", BF16, TypeError, dict(gather=blank(torch.bool, 16))),
        ("2Dx3D", BF16, ValueError, dict(gather=blank(INT32, 8, 2))),
        *((form, BF16, ValueError, dict(gather=blank(INT32, 4))) for form in FORMS[1:]),
        ("2Dx3D", BF16, TypeError, dict(row_weight=blank(INT32, 16))),
        ("2Dx3D", BF16, ValueError, dict(row_weight=blank(BF16, 16, 1))),
        ("2Dx3D", BF16, ValueError, dict(row_weight=blank(BF16, 16), gather=blank(INT32, 5))),
        *((form, BF16, ValueError, dict(row_weight=blank(BF16, 4))) for form in FORMS[1:]),
        ("2Dx3D", E4M3, TypeError, dict(out_dtype=E4M3)),
        ("2Dx3D", BF16, TypeError, dict(out_dtype="bfloat16")),
        ("2Dx3D", BF16, ValueError, dict(fast_accum=True)),
        ("2Dx3D", E4M3, TypeError, dict(fast_accum=1)),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else case_name(value),
)
def test_bad_stacked_input(form, dtype, error, change):
    inputs = grouped_inputs(form, (4, 4, 4), "cpu", a=dtype, m=4, n=8, k=32)
    assert_refused(inputs | change, next(iter(change)), error)


@pytest.mark.parametrize(
    "name, error, value",
    [
        ("a[1]", TypeError, None),
        ("a[0]", TypeError, blank(FP32, 4, 32)),
        ("a[1]", TypeError, blank(torch.float8_e5m2, 5, 48)),
        ("a[1]", ValueError, blank(E4M3, 1, 5, 48)),
        ("b", TypeError, blank(E4M3, 2, 32, 8)),
        ("b", ValueError, [blank(E4M3, 32, 8)]),
        ("b[0]", TypeError, blank(BF16, 32, 8)),
        ("b[1]", ValueError, blank(E4M3, 32, 16)),
        ("b[1]", ValueError, blank(E4M3, 48, 15)),
        ("b[1]", ValueError, blank(E4M3, 48, 16).to("meta")),
        ("scale_a", ValueError, None),
        ("scale_a", TypeError, blank(FP32)),
        ("scale_a[1]", ValueError, blank(FP32, 1, 5)),
        ("scale_b", ValueError, [blank(FP32)] * 3),
        ("scale_b[0]", TypeError, blank(BF16, 8)),
        ("scale_b[1]", ValueError, blank(FP32, 16, 1)),
        ("bias", ValueError, []),
        ("bias[1]", TypeError, None),
        ("bias[1]", TypeError, blank(FP32, 16)),
        ("bias[1]", ValueError, blank(BF16, 8)),
        ("offs", ValueError, blank(INT32, 2)),
        ("gather", ValueError, blank(INT32, 9)),
        ("row_weight", ValueError, blank(BF16, 9)),
        ("activation", ValueError, "swish"),
        ("out_dtype", TypeError, INT32),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else case_name(value),
)
def test_bad_list_input(name, error, value):
    inputs = list_inputs([(4, 8, 32), (5, 16, 48)], "cpu", a=E4M3, **LISTED)
    if name.endswith("]"):
        inputs[name[:-3]][int(name[-2])] = value
    else:
        inputs[name] = value
    assert_refused(inputs, name, error)


@pytest.mark.parametrize("name", ["b", "offs", "scale_a", "scale_b", "bias", "gather", "row_weight"])
def test_a_tensor_on_another_device(device, name):
    inputs = grouped_inputs("2Dx3D", FEW, device, a=E4M3, **FUSED)
    inputs[name] = inputs[name].to("cpu" if device == "cuda" else "meta")
    assert_refused(inputs, name, ValueError)
