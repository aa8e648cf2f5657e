"""What can be told of Blackwell's decode kernel without a GPU."""

import inspect
import itertools
import re

import cutlass.cute as cute
import cutlass.utils.blackwell_helpers as blackwell
import pytest
import torch
from cutlass import BFloat16

import cutlass_ops
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.runtime import table
from cutlass_ops.kernels.runtime.target import named_target
from cutlass_ops.kernels.sm90 import decode_attention as hopper
from cutlass_ops.kernels.sm100 import decode_attention, hardware
from cutlass_ops.kernels.sm100.decode import config
from cutlass_ops.kernels.sm100.decode.config import LANES, MMA_DEPTH, RUN, DecodeSpec, swizzled
from cutlass_ops.kernels.sm100.decode.mma import tiled_mma
from cutlass_ops.kernels.sm100.decode.shared import matrix_layout
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32
from tests.kernels.disassembly import machine_code
from tests.kernels.dry_run import launches_on
from tests.kernels.sm100_decode import on_hopper

B200 = named_target("sm100")
EVERY_SPEC = [
    config.choose(Features(BF16, cache, head_size), rows, 16 if head_size * cache.itemsize % 16 == 0 else 8, "sm100")
    for cache, head_size, rows in itertools.product((BF16, E4M3), range(8, 257, 8), (1, 17, 1000))
]


def spec_name(spec):
    return f"{spec.name}-{str(spec.features.cache).removeprefix('torch.')}-{spec.arch}"


@pytest.mark.parametrize(
    "spec",
    [
        *table.BLACKWELL.specs("decode_attention", "sm100"),
        config.choose(Features(FP16, E5M2, 72, torch.int64, FP32, torch.int64, BF16, softcap=True), 4, 8, "sm103"),
        config.choose(
            Features(BF16, E4M3, 128, torch.int32, torch.bool, torch.int32, mask_by_key=True), 4, 16, "sm110"
        ),
    ],
    ids=spec_name,
)
def test_every_config_compiles(spec):
    code = machine_code(spec)

    blocks = spec.width // LANES
    assert code.count("UTCHMMA") == (spec.depth + blocks * LANES) // MMA_DEPTH
    assert code.count("UTCBAR") == 2  # a commit for each product
    assert "UTCATOMSWS.FIND_AND_SET" in code and "UTCATOMSWS.AND" in code  # It allocates tensor memory, and frees it.
    assert re.findall(r"LDTM\.x(\d+)", code) == [str(spec.rows)] * (1 + blocks)
    assert not re.search(r"\bSTL\b", code), "it spills registers"
    assert ("cutlass_ops_mask_plan" in code) == (spec.features.mask is not None)
    registers = int(re.search(r"sm100_decode\S*:\s+REG:(\d+)", code)[1])
    assert registers * 256 * spec.ctas_per_sm <= 2**16


def test_the_stand_in_for_hopper_compiles():
    code = machine_code(on_hopper(config.choose(Features(BF16, E4M3, 256), 4, 16, "sm100")))

    assert "LDGSTS" in code and "LDS.U16" in code


def test_specs_has_every_config():
    def shape(spec):
        return spec.rows, spec.width, spec.widens, spec.stages

    assert set(map(shape, table.BLACKWELL.specs("decode_attention", "sm100"))) == set(map(shape, EVERY_SPEC))
    assert {spec.arch for spec in table.BLACKWELL.specs("decode_attention", "sm101")} == {"sm_110a"}


def test_memory_fits_and_is_aligned():
    for spec in EVERY_SPEC:
        plan = spec.shared
        assert spec.ctas_per_sm >= 1
        assert spec.ctas_per_sm * (plan.end + hardware.SHARED_RESERVED) <= hardware.SHARED_PER_SM
        assert spec.ctas_per_sm * spec.tmem_columns <= hardware.TMEM_COLUMNS
        assert spec.tmem_columns in (32, 64) and spec.tmem_columns >= spec.rows * spec.width // LANES
        assert all(offset % 1024 == 0 for offset in (*plan[:4], spec.stage_bytes))  # the period of the swizzle
        assert all(offset % 16 == 0 for offset in (plan.exchange, spec.exchange_stride, plan.row_scales, plan.entries))
        assert plan.pipeline % 8 == plan.done % 8 == plan.tmem_slot % 4 == 0
        # What is multiplied has been filled, and what is filled has room.
        assert spec.features.head_size <= spec.depth <= spec.row_bytes // spec.features.cache.itemsize <= spec.width


@pytest.mark.parametrize(
    "head_size, rows, stages, reason",
    [
        (128, 16, 7, "shared memory"),
        (256, 32, 3, "shared memory"),
        (256, 512, 3, "tensor memory"),
        (128, 24, 3, "rows among"),
        (128, 16, 2, "3 stages"),
    ],
)
def test_a_config_that_cannot_run_is_refused(head_size, rows, stages, reason):
    with pytest.raises(ValueError, match=reason):
        DecodeSpec(Features(BF16, BF16, head_size), rows, stages)


@pytest.mark.parametrize("rows", config.UNIT_ROWS)
def test_the_threads_runs_cover_each_row_once_without_bank_conflicts(rows):
    spec = DecodeSpec(Features(BF16, BF16, 128), rows, 3)
    starts = [(thread // spec.row_threads, RUN * (thread % spec.row_threads)) for thread in range(LANES)]
    runs = range(0, LANES, spec.run_stride)

    weights = [swizzled(rows, row, 2 * key, 2 * first) for row, first in starts for key in runs]
    assert sorted(weights) == list(range(0, spec.shared.exchange - spec.shared.weights, 2 * RUN))
    for eight in range(0, LANES, 8):
        assert len({(row * spec.exchange_stride + 4 * first) % 128 for row, first in starts[eight : eight + 8]}) == 8


@pytest.mark.parametrize("rows, head_size", [(16, 256), (32, 128)])
def test_threads_and_tensor_cores_agree_on_the_layouts(rows, head_size):
    """Each operand as we write it, as we describe it, and as the DSL lays it out for such an MMA."""
    spec, checked = DecodeSpec(Features(BF16, BF16, head_size), rows, 3), []

    def byte_of(layout, coordinate):
        swizzle, plain = layout.inner, 2 * cute.crd2idx(coordinate, layout.outer)
        return plain ^ (plain >> swizzle.num_shift & (1 << swizzle.num_bits) - 1 << swizzle.num_base)

    def check(make_theirs, height, width, transposed, is_values):
        mma, ours = tiled_mma(spec, is_values), matrix_layout(BF16, height, width, transposed)
        tile = (head_size, rows, LANES) if is_values else (LANES, rows, head_size)
        theirs = make_theirs(mma, tile, BFloat16, 1)
        for row, column in itertools.product({0, 1, 2, 4, 7, 8, 13, height - 1}, range(3, width, 12)):
            m, k = (column, row) if transposed else (row, column)
            written = swizzled(height, row, 2 * column & -16, 2 * column & 15)
            assert written == byte_of(ours, (m, k))
            assert written == byte_of(theirs, ((m % LANES, k % MMA_DEPTH), m // LANES, k // MMA_DEPTH, 0))
        result = mma.make_fragment_C(mma.partition_shape_C((LANES, rows))).layout
        assert cute.crd2idx(((77, 5), 0, 0), result) == hardware.tmem_offset(77, 5)
        checked.append(tile)

    @cute.jit
    def trace():
        check(blackwell.make_smem_layout_a, LANES, head_size, False, False)  # K
        check(blackwell.make_smem_layout_b, rows, head_size, False, False)  # q
        check(blackwell.make_smem_layout_a, LANES, head_size, True, True)  # V
        check(blackwell.make_smem_layout_b, rows, LANES, False, True)  # the weights

    cute.compile(trace, options="--gpu-arch sm_100a")
    assert len(checked) == 4


@pytest.fixture
def dry_run():
    def run(target=B200, heads=8, **options):
        q, k = torch.zeros(3, heads, 2, 128, dtype=BF16), torch.zeros(3, 2, 4096, 128, dtype=BF16)
        with launches_on(target) as launches:
            cutlass_ops.decode_attention(q, k, k, causal=True, **options)
        (launch,) = launches
        return launch

    return run


def test_the_window_and_the_scale_reach_the_kernel(dry_run):
    spec, arguments = dry_run(window=200, scale=0.375, softcap=30.0, num_splits=5)

    assert (arguments.sizes.window, arguments.sizes.lookahead) == (200, 0)
    assert (arguments.scale, arguments.softcap, arguments.work.splits) == (0.375, 30.0, 5)
    assert spec.features.softcap
    assert dry_run()[1].sizes.window > 4096


@pytest.mark.parametrize("arch", ["sm100", "sm103", "sm110"])
@pytest.mark.parametrize("heads, rows, row_blocks", [(8, 16, 1), (18, 32, 1), (80, 32, 3)])
def test_the_launch_suits_the_card_and_the_rows(dry_run, arch, heads, rows, row_blocks):
    target = named_target(arch)

    spec, arguments = dry_run(target, heads)

    assert (spec.arch, spec.rows, arguments.sizes.row_blocks) == (hardware.dsl_arch(arch), rows, row_blocks)
    assert spec.name == decode_attention.describe(target, heads, 2, 2, 128)
    assert spec.shared_bytes <= arguments.work.shared_bytes <= hardware.SHARED_PER_CTA
    assert arguments.work.ctas <= target.sm_count * spec.ctas_per_sm


def test_stock_stays_where_the_cache_would_be_read_many_times():
    def reason(queries, saves_copy=False):
        return decode_attention.loses_to_stock(B200, 16, 64, 8, queries, 8192, 128, False, saves_copy)

    assert reason(8) is None and reason(16, saves_copy=True) is None
    assert "more than twice" in reason(16)


@pytest.mark.parametrize("name", ["launch", "describe", "loses_to_stock"])
def test_the_signatures_are_hoppers(name):
    assert inspect.signature(getattr(decode_attention, name)) == inspect.signature(getattr(hopper, name))
