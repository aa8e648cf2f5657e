"""The Blackwell launchers on CPU tensors. Their arguments must be those of Hopper's, which run on a real card."""

import ctypes
from functools import partial
from typing import NamedTuple

import pytest
import torch

from cutlass_ops.kernels.common.gemm_arguments import RECORD_BYTES, GemmArguments, Record
from cutlass_ops.kernels.runtime import compiler, dispatch
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.kernels.sm90 import grouped_mm as hopper_grouped_mm
from cutlass_ops.kernels.sm90 import grouped_mm_list as hopper_list
from cutlass_ops.kernels.sm90 import mm as hopper_mm
from cutlass_ops.kernels.sm90 import scaled_mm as hopper_scaled_mm
from cutlass_ops.kernels.sm90.gemm import dense
from cutlass_ops.kernels.sm100 import grouped_mm, grouped_mm_list, mm, scaled_mm
from cutlass_ops.ops import mm as mm_op
from cutlass_ops.ops import scaled_mm as scaled_mm_op
from tests import grouped
from tests.helpers import BF16, E4M3, E5M2, FP16, case_name, scaled_mm_inputs
from tests.layer import mm_inputs

CARD = Target("sm103", 148, "NVIDIA B300")
FP32 = torch.float32


class Launch(NamedTuple):
    spec: object
    arguments: tuple


@pytest.fixture
def launches(monkeypatch):
    """Runs an op on a kernel module, and returns what would have been launched."""
    made = []

    def run(spec, device, arguments):
        if spec.name.endswith("list_table"):  # The records live only until the launch returns.
            words = (ctypes.c_int64 * len(Record._fields) * arguments[1]).from_address(arguments[2])
            made.append(Launch(spec, (arguments[0], [Record(*record) for record in words])))
        else:
            made.append(Launch(spec, GemmArguments(*arguments)))

    def launches_of(module, run_into, out, inputs):
        made.clear()
        monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: module.launch)
        run_into(out, **inputs)
        return list(made)

    monkeypatch.setattr(compiler, "load", lambda spec: spec)
    monkeypatch.setattr(compiler, "run", run)
    monkeypatch.setattr(dense, "prepare", dense.prepare.__wrapped__)
    for module in (dense, hopper_grouped_mm, hopper_list, scaled_mm, grouped_mm, grouped_mm_list):
        monkeypatch.setattr(module, "gpu_target", lambda device: CARD, raising=False)
    return launches_of


def assert_same_matmul(ours, hoppers):
    for field in ("a", "b", "epilogue", "form", "k_major", "gather"):
        assert getattr(ours.spec, field) == getattr(hoppers.spec, field)
    assert ours.spec.arch == "sm_103a"
    assert ours.arguments._replace(clusters=0) == hoppers.arguments._replace(clusters=0)
    assert shape_of(ours.arguments) == shape_of(ours.spec.program()[1])
    assert 1 <= ours.arguments.clusters <= CARD.sm_count // ours.spec.config.cluster


def shape_of(arguments):
    return tuple(map(shape_of, arguments)) if isinstance(arguments, tuple) else type(arguments)


def scaled_mm_into(out, a, b, scale_a, scale_b, bias=None, activation=None, residual=None, out_scale=None, **zeros):
    scaled_mm_op.run_into(out, a, b, scale_a, scale_b, bias, activation, residual, out_scale, False, **zeros)


def mm_into(out, a, b, bias=None, activation=None, residual=None):
    mm_op.run_into(out, a, b, bias, activation, residual)


@pytest.mark.parametrize("m", [1, 40, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(scale_a="tensor"),
        dict(scale_b="tensor", b=E5M2),
        dict(scale_a="tensor", scale_b="tensor", bias=FP16),
        dict(bias=FP32, activation="gelu", residual=BF16, out_scale=0.5),
    ],
    ids=case_name,
)
def test_scaled_mm(launches, m, options):
    inputs, out = scaled_mm_inputs(m, 5000, 784, "cpu", **options), torch.empty(m, 5008, dtype=BF16)[:, :5000]

    (ours,), (hoppers,) = (launches(module, scaled_mm_into, out, inputs) for module in (scaled_mm, hopper_scaled_mm))

    assert_same_matmul(ours, hoppers)
    assert ours.spec.name == scaled_mm.describe(CARD, m, 5000, 784, False)
    assert ours.spec.staged == (m == 1000)


def test_a_split_has_a_cluster_for_each_tile(launches):
    out = torch.empty(3, 1000, dtype=BF16)

    (launch,) = launches(scaled_mm, scaled_mm_into, out, scaled_mm_inputs(3, 1000, 1024, "cpu"))

    assert (launch.spec.config.split_k, launch.arguments.clusters) == (2, 16)


@pytest.mark.parametrize("k", [0, 1368])
def test_operands_that_tma_cannot_read_are_copied(launches, k):
    out = torch.empty(300, 77, dtype=BF16)

    (launch,) = launches(scaled_mm, scaled_mm_into, out, scaled_mm_inputs(300, 77, k, "cpu"))

    a, b = launch.arguments.a, launch.arguments.sides[0].b
    assert launch.arguments.k == (k or 16) and not launch.spec.staged
    assert (a.address | a.row_stride | b.address | b.column_stride) % 16 == 0
    assert (a.column_stride, b.row_stride) == (1, 1)


@pytest.mark.parametrize("m", [8, 304])
@pytest.mark.parametrize("layout", grouped.LAYOUTS)
def test_mm(launches, m, layout):
    inputs = mm_inputs(m, 264, 136, "cpu", layout=layout, bias=BF16, residual=BF16)
    out = torch.empty(m, 264, dtype=BF16)

    assert_same_matmul(*(launches(module, mm_into, out, inputs)[0] for module in (mm, hopper_mm)))


@pytest.mark.parametrize("sizes", [grouped.FEW, grouped.MANY, (700, 600)], ids=["few", "many", "pairs"])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, dict(layout=layout)) for form in grouped.FORMS for layout in grouped.LAYOUTS),
        *((form, dict(a=E4M3)) for form in grouped.FORMS),
        ("2Dx3D", grouped.FUSED | dict(a=E4M3)),
        ("2Dx3D", grouped.INTERLEAVED),
        ("2Dx3D", grouped.FUSED | dict(a=FP16, layout="row-row")),
    ],
    ids=case_name,
)
def test_grouped_mm(launches, form, sizes, options):
    inputs = grouped.grouped_inputs(form, sizes, "cpu", k=48, **options)
    out = torch.empty(grouped.output_shape(inputs), dtype=BF16)

    (ours,), (hoppers,) = (
        launches(each, grouped.stacked_into, out, inputs) for each in (grouped_mm, hopper_grouped_mm)
    )

    assert_same_matmul(ours, hoppers)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(7, 96, 512), (0, 32, 32), (3, 64, 128)], dict(a=E4M3, bias=FP32)),
        ([(904, 512, 64), (704, 256, 32)], dict(layout="column-row", gated=True, activation="silu")),
        ([(2, 16, 16)] * 130, {}),
    ],
    ids=["fp8", "gated pairs", "two tables"],
)
def test_lists(launches, shapes, options):
    inputs = grouped.list_inputs(shapes, "cpu", **options)
    outs = [torch.empty(m, n // (1 + ("gated" in options)), dtype=BF16) for m, n, _ in shapes]

    (*tables, ours), (*wanted, hoppers) = (
        launches(module, grouped.list_into, outs, inputs) for module in (grouped_mm_list, hopper_list)
    )

    assert [table.arguments[1] for table in tables] == [table.arguments[1] for table in wanted]
    first = ours.arguments.grouping.table
    assert [table.arguments[0] for table in tables] == [first + 128 * i * RECORD_BYTES for i in range(len(tables))]
    assert all((table.spec.gemm, table.spec.arch) == (ours.spec.one_cta, "sm_103a") for table in tables)
    assert ours.arguments[:4] == hoppers.arguments[:4]
    assert (ours.spec.epilogue, ours.spec.k_major) == (hoppers.spec.epilogue, hoppers.spec.k_major)
    assert shape_of(ours.arguments) == shape_of(ours.spec.program()[1])


def test_an_empty_output_launches_nothing(launches):
    assert launches(scaled_mm, scaled_mm_into, torch.empty(0, 16, dtype=BF16), scaled_mm_inputs(0, 16, 16, "cpu")) == []


def test_the_forms_that_it_lacks_are_refused_by_name(launches):
    out, make = torch.empty(8, 256, dtype=BF16), partial(scaled_mm_inputs, 8, 256, 256, "cpu")
    blocks = dict(n=256, k=256, tail=0, **grouped.BLOCKWISE)
    calls = [
        ("int8", scaled_mm, scaled_mm_into, out, make(a=torch.int8, b=torch.int8, azp="row")),
        ("blockwise", scaled_mm, scaled_mm_into, out, make(scale_a="block", scale_b="block")),
        ("blockwise", grouped_mm, grouped.stacked_into, out, grouped.grouped_inputs("2Dx3D", [8], "cpu", **blocks)),
        (
            "blockwise", grouped_mm_list, grouped.list_into, [out],
            grouped.list_inputs([(8, 256, 256)], "cpu", **grouped.BLOCKWISE),
        ),
    ]  # fmt: skip
    for form, *call in calls:
        with pytest.raises(UnsupportedError, match=form):
            launches(*call)
    with pytest.raises(UnsupportedError, match="blockwise"):
        scaled_mm.describe(CARD, 8, 256, 256, False, blockwise=True)
    with pytest.raises(UnsupportedError, match="int8"):
        scaled_mm.loses_to_stock(CARD, 8, 256, 256, False, True, torch.int8)
