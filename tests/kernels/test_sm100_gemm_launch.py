"""The Blackwell launcher on CPU tensors. Its arguments must be those of Hopper's, which runs on a real card."""

from functools import partial

import pytest
import torch

from cutlass_ops.kernels.gemm.cute.records import RECORD_BYTES
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.kernels.sm100.gemm import launch as blackwell
from cutlass_ops.ops.operator import OPERATORS
from tests import grouped
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, case_name, scaled_mm_inputs
from tests.kernels.dry_run import H100, launches_on
from tests.layer import mm_inputs

CARD = Target("sm103", 148, "NVIDIA B300")
NO_LISTS = {"scale_a": [], "scale_b": [], "bias": []}


def launches(op, outs, inputs, card=CARD):
    with launches_on(card) as made:
        OPERATORS[op].run_into(outs[0], outs[1:], **inputs)
    return made


def same_as_hoppers(op, out, inputs):
    """Returns the one launch."""
    (ours,), (hoppers,) = (launches(op, [out], inputs, card) for card in (CARD, H100))
    for field in ("a", "b", "epilogue", "form", "k_major", "gather"):
        assert getattr(ours.spec, field) == getattr(hoppers.spec, field)
    assert ours.spec.arch == "sm_103a"
    assert ours.arguments[0] == hoppers.arguments[0]
    assert 1 <= ours.arguments[1] <= CARD.sm_count // ours.spec.config.cluster
    return ours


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
def test_scaled_mm(m, options):
    inputs, out = scaled_mm_inputs(m, 5000, 784, "cpu", **options), torch.empty(m, 5008, dtype=BF16)[:, :5000]

    ours = same_as_hoppers("scaled_mm", out, inputs)

    assert ours.spec.name == blackwell.describe(CARD, op="scaled_mm", m=m, n=5000, k=784, dtype=E4M3)
    assert ours.spec.staged == (m == 1000)


def test_a_split_has_a_cluster_for_each_tile():
    out = torch.empty(3, 1000, dtype=BF16)

    (launch,) = launches("scaled_mm", [out], scaled_mm_inputs(3, 1000, 1024, "cpu"))

    assert (launch.spec.config.split_k, launch.arguments[1]) == (2, 16)


@pytest.mark.parametrize("k", [0, 1368])
def test_operands_that_tma_cannot_read_are_copied(k):
    out = torch.empty(300, 77, dtype=BF16)

    (launch,) = launches("scaled_mm", [out], scaled_mm_inputs(300, 77, k, "cpu"))

    a, b = launch.arguments[0].a, launch.arguments[0].weights[0].b
    assert launch.arguments[0].k == (k or 16) and not launch.spec.staged
    assert (a.address | a.row_stride | b.address | b.row_stride) % 16 == 0
    assert (a.column_stride, b.column_stride) == (1, 1)


@pytest.mark.parametrize("m", [8, 304])
@pytest.mark.parametrize("layout", grouped.LAYOUTS)
def test_mm(m, layout):
    inputs = mm_inputs(m, 264, 136, "cpu", layout=layout, bias=BF16, residual=BF16)
    out = torch.empty(m, 264, dtype=BF16)

    same_as_hoppers("mm", out, inputs)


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
def test_grouped_mm(form, sizes, options):
    inputs = grouped.grouped_inputs(form, sizes, "cpu", k=48, **options)
    out = torch.empty(grouped.output_shape(inputs), dtype=BF16)

    same_as_hoppers("grouped_mm", out, inputs)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(7, 96, 512), (0, 32, 32), (3, 64, 128)], dict(a=E4M3, bias=FP32)),
        ([(904, 512, 64), (704, 256, 32)], dict(layout="column-row", gated=True, activation="silu")),
        ([(2, 16, 16)] * 130, {}),
    ],
    ids=["fp8", "gated pairs", "two tables"],
)
def test_lists(shapes, options):
    inputs = grouped.list_inputs(shapes, "cpu", **options)
    outs = [torch.empty(m, n // (1 + ("gated" in options)), dtype=BF16) for m, n, _ in shapes]

    (*tables, ours), (*wanted, hoppers) = (
        launches("grouped_mm_list", outs, NO_LISTS | inputs, card) for card in (CARD, H100)
    )

    assert [table.arguments[1:] for table in tables] == [table.arguments[1:] for table in wanted]
    first = ours.arguments[0].grouping.table
    assert [table.arguments[0] for table in tables] == [first + 128 * i * RECORD_BYTES for i in range(len(tables))]
    assert all((table.spec.gemm, table.spec.arch) == (ours.spec, "sm_103a") for table in tables)
    assert ours.arguments[0][:4] == hoppers.arguments[0][:4]
    assert (ours.spec.epilogue, ours.spec.k_major) == (hoppers.spec.epilogue, hoppers.spec.k_major)


def test_an_empty_output_launches_nothing():
    assert launches("scaled_mm", [torch.empty(0, 16, dtype=BF16)], scaled_mm_inputs(0, 16, 16, "cpu")) == []


def test_the_forms_that_it_lacks_are_refused_by_name():
    out, make = torch.empty(8, 256, dtype=BF16), partial(scaled_mm_inputs, 8, 256, 256, "cpu")
    calls = [
        ("int8", "scaled_mm", make(a=torch.int8, b=torch.int8, azp="row")),
        ("blockwise", "scaled_mm", make(scale_a="block", scale_b="block")),
        (
            "blockwise",
            "grouped_mm",
            grouped.grouped_inputs("2Dx3D", [8], "cpu", n=256, k=256, tail=0, **grouped.BLOCKWISE),
        ),
        ("blockwise", "grouped_mm_list", NO_LISTS | grouped.list_inputs([(8, 256, 256)], "cpu", **grouped.BLOCKWISE)),
    ]
    for form, op, inputs in calls:
        with pytest.raises(UnsupportedError, match=form):
            launches(op, [out], inputs)
    sizes = dict(op="scaled_mm", m=8, n=256, k=256)
    with pytest.raises(UnsupportedError, match="blockwise"):
        blackwell.describe(CARD, **sizes, dtype=E4M3, blockwise=True)
    with pytest.raises(UnsupportedError, match="int8"):
        blackwell.loses_to_stock(CARD, **sizes, dtype=torch.int8)
