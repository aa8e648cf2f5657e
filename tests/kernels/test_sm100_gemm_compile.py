"""What can be told of the Blackwell matmul without a GPU: its machine code, and its layouts beside the DSL's own."""

import re

import cutlass.cute as cute
import pytest
import torch
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import tcgen05
from cutlass.utils import blackwell_helpers

from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.gemm.cute.operands import operand_layouts
from cutlass_ops.kernels.gemm.cute.records import TableSpec
from cutlass_ops.kernels.gemm.cute.spec import Variant
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.activation import Activation
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.out_scale import OutScale
from cutlass_ops.kernels.gemm.epilogue.residual import Residual
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale, RowScale
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.runtime.table import BLACKWELL
from cutlass_ops.kernels.sm100 import hardware, tensor_memory
from cutlass_ops.kernels.sm100.gemm.heuristics import dense_configs, grouped_configs, specify
from cutlass_ops.kernels.sm100.gemm.mainloop import by_instruction, make_mma
from tests.helpers import BF16, E4M3, E5M2, FP16
from tests.kernels.disassembly import machine_code

FP32 = torch.float32
_, SKINNY, LONE, PAIR = grouped_configs()
GATHERED = {"form": Form.RAGGED_M, "gather": torch.int64}
UP = Variant.usual(E4M3, Bias(BF16), Gate(activation="silu"), RowWeight(BF16), **GATHERED)
GPT_OSS = Variant.usual(BF16, Bias(BF16), Gate(True, 7.0, 1.702, 1.0, "silu"), k_major=(True, False), **GATHERED)
WHOLE = RowScale(FP32), ColumnScale(FP32), Bias(FP32), Activation("gelu"), Residual(FP16), OutScale(FP32)
BATCHED = Variant(FP16, FP16, Epilogue(FP16), form=Form.BATCHED, k_major=(True, False))

VARIANTS = {  # Each of the family's other members gets a swapped, a one-SM and a two-SM kernel.
    "sm103-fused-experts-pair": specify("sm103", UP, PAIR),
    "sm103-fused-experts-swap": specify("sm103", UP, grouped_configs(2)[1]),
    "sm103-interleaved-pair": specify("sm103", GPT_OSS, PAIR),
    "sm103-whole-epilogue": specify("sm103", Variant(E4M3, E5M2, Epilogue(E4M3, WHOLE), aligned_out=False), LONE),
    "sm110-ragged-k": specify("sm110", Variant.usual(BF16, form=Form.RAGGED_K, k_major=(False, False)), PAIR),
    "sm110-batched-split": specify("sm110", BATCHED, dense_configs()[1]),
    "sm110-staged-residual": specify("sm110", Variant.usual(BF16, Bias(BF16), Residual(BF16)), LONE),
}


def name_of(spec):
    return f"{spec.name}-{spec.a}"


def assert_is_a_blackwell_matmul(code, spec):
    config = spec.config
    multiply = ("UTCQMMA" if spec.a.itemsize == 1 else "UTCHMMA") + ".2CTA" * config.pair
    multiplies = re.findall(r"UTC\wMMA\S*", code)
    assert set(multiplies) == {multiply} and len(multiplies) >= 4 * config.blocks
    assert set(re.findall(r"UTCBAR\S*", code)) == {"UTCBAR" + ".2CTA.MULTICAST" * config.pair}
    assert "UTCATOMSWS" + ".2CTA" * config.pair + ".FIND_AND_SET" in code, "it allocates no tensor memory"
    assert "UTCATOMSWS.AND" in code, "it frees no tensor memory"
    assert "LDTM.16dp256bit" in code and "UTMALDG" in code
    stack, static_shared = map(int, re.search(r"STACK:(\d+) SHARED:(\d+)", code).groups())
    assert stack == 0 and not re.search(r"\bSTL\b", code), "it spills registers"
    assert static_shared + config.shared.end <= hardware.SHARED_PER_SM
    assert config.tmem_columns <= hardware.TMEM_COLUMNS


@pytest.mark.parametrize("spec", BLACKWELL.specs("scaled_mm", "sm100"), ids=name_of)
def test_every_dense_config(spec):
    assert_is_a_blackwell_matmul(machine_code(spec), spec)


@pytest.mark.parametrize(
    "spec", [spec for spec in BLACKWELL.specs("grouped_mm", "sm100") if spec.a == BF16], ids=name_of
)
def test_every_grouped_config(spec):
    assert_is_a_blackwell_matmul(machine_code(spec), spec)


@pytest.mark.parametrize(("config", "dtype"), [(SKINNY, BF16), (PAIR, E4M3)], ids=["swap", "pair"])
def test_lists(config, dtype):
    spec = specify("sm100", Variant.usual(dtype, form=Form.LIST), config)

    assert {spec, TableSpec(spec, 8)} <= set(BLACKWELL.specs("grouped_mm_list", "sm100"))
    assert_is_a_blackwell_matmul(machine_code(spec), spec)
    assert "cutlass_ops_list_table" in machine_code(TableSpec(spec, 8))


@pytest.mark.parametrize("name", VARIANTS)
def test_the_variants_and_the_rest_of_the_family(name):
    assert_is_a_blackwell_matmul(machine_code(VARIANTS[name]), VARIANTS[name])


@pytest.mark.parametrize("op", BLACKWELL.ops)
def test_specs_are_for_the_arch_that_is_asked_for(op):
    for arch, wanted in {"sm100": "sm_100a", "sm103": "sm_103a", "sm110": "sm_110a", "sm101": "sm_110a"}.items():
        assert {spec.arch for spec in BLACKWELL.specs(op, arch)} == {wanted}
    with pytest.raises(ValueError, match="sm120"):
        BLACKWELL.specs(op, "sm120")


def check_layouts(spec):
    config, mma = spec.config, make_mma(spec)
    tile = (config.mma_rows * config.cluster_m, config.columns, spec.tile_k)
    rows, columns = operand_layouts(spec.one_cta)[:: -1 if config.swap else 1]
    makers = blackwell_helpers.make_smem_layout_a, blackwell_helpers.make_smem_layout_b
    for operand, make in zip((rows, columns), makers, strict=True):
        wanted = make(mma, tile, dsl_type(spec.a), config.stages)
        assert str(by_instruction(operand, Int32(0), operand.rows).layout) == str(wanted.outer)
        assert str(wanted.inner) == "S<3,4,3>"

    layout = mma.make_fragment_C(mma.partition_shape_C(tile[:2])).layout
    sums = cute.make_tensor(tensor_memory.pointer(Int32(0)), layout)[(None, None), 0, 0]
    read = tcgen05.make_tmem_copy(cute.make_copy_atom(tcgen05.Ld16x256bOp(tcgen05.Repetition.x2), Float32), sums)
    for warp in range(4 * config.consumers):
        row = config.first_row(warp, 0)
        assert sums.layout((row + 15, 9)) == hardware.tmem_offset(config.first_lane(warp) + 15, 9)
    for warp, lane in ((0, 0), (1, 5), (3, 31)):
        places = read.get_slice(32 * warp + lane).partition_D(cute.make_identity_tensor(sums.shape))
        row, column = config.first_row(warp, 0) + lane // 4, 2 * (lane % 4)
        as_in_wgmma = [(row + i // 2 % 2 * 8, column + i // 4 * 8 + i % 2) for i in range(8)]
        found = [(cute.crd2idx(places[i][0], sums.shape[0]), places[i][1]) for i in range(8)]
        assert found == as_in_wgmma


def test_the_stages_and_the_sums_lie_as_the_dsl_has_them():
    specs = [
        specify("sm100", Variant.usual(dtype, k_major=(k_major or config.swap, k_major)), config)
        for config in dense_configs()
        for dtype, k_major in ((E4M3, True), (BF16, True), (BF16, False))
    ]
    checked = []

    def check_all():
        checked.extend(map(check_layouts, specs))

    @cute.kernel
    def kernel():
        check_all()

    @cute.jit
    def program():
        kernel().launch(grid=(1, 1, 1), block=(128, 1, 1))

    cute.compile(program, options="--gpu-arch sm_100a")

    assert len(checked) == len(specs)
