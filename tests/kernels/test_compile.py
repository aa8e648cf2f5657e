"""What can be told of a kernel without a GPU, by reading its machine code."""

import os
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.rows import Scales
from cutlass_ops.kernels.gemm.cute.records import TableSpec
from cutlass_ops.kernels.gemm.cute.spec import Problem, Variant
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale, RowScale
from cutlass_ops.kernels.gemm.epilogue.zero_point import ZeroPoint
from cutlass_ops.kernels.gemm.formats.blockwise import Blockwise
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.sm90.decode import config as decode
from cutlass_ops.kernels.sm90.gemm.heuristics import choose, choose_packed, choose_packed_grouped, deepest, specify
from cutlass_ops.kernels.sm90.prefill import config as prefill
from cutlass_ops.kernels.sm90.rows.config import RowSpec
from tests.kernels.cases import BF16, DECODE, DENSE, E4M3, GROUPED, PACKED, PREFILL
from tests.kernels.disassembly import early_uses, machine_code

FP32, INT32 = torch.float32, torch.int32


def sample(names, kind):
    """One config of each kind, and in turn the first, the second and so on. CI has no time to compile them all."""
    if os.environ.get("CUTLASS_OPS_CONFIGS") == "all":
        return list(names)
    kinds = defaultdict(list)
    for name in names:
        kinds[kind(name)].append(name)
    return [alike[turn % len(alike)] for turn, alike in enumerate(kinds.values())]


def tiling(config):
    """What decides the registers that a matmul needs."""
    return config.tile_m, config.tile_n, config.split_k > 1, config.level, config.lockstep


def assert_registers_suffice(code, name, at_launch):
    """A warpgroup that asks for more registers than the others gave up waits for ever."""
    if "USETMAXREG" in code:
        assert int(re.search(rf"{name}\S*:\s+REG:(\d+)", code)[1]) == at_launch


def assert_is_a_hopper_matmul(code, spec):
    if spec.by_warp:
        assert code.count("HMMA") >= 8 and "GMMA" not in code and "UTMALDG" in code
        return
    multiplies = len(re.findall({E4M3: "QGMMA", torch.int8: "IGMMA", BF16: "HGMMA"}[spec.a], code))
    assert multiplies >= 4
    assert code.count("WARPGROUP.DEPBAR") < multiplies  # The assembler has not put a wait after each.
    assert not early_uses(code)
    assert "UTMALDG" in code
    assert ("MULTICAST" in code) == (spec.config.multicast > 1)
    assert_registers_suffice(code, "gemm", 168)


@pytest.mark.parametrize("name", sample(DENSE, lambda name: (tiling(DENSE[name][0]), DENSE[name][1])))
def test_a_dense_config(name):
    config, promote = DENSE[name]
    spec = specify(Variant.usual(E4M3, promote=promote), config)

    code = machine_code(spec)

    assert_is_a_hopper_matmul(code, spec)
    # The wide ping-pong tiles keep two words on the stack from one tile to the next, ahead of the mainloop.
    checked = code[code.index("GMMA") :] if config.pingpong and config.tile_n > 128 else code
    assert not re.search(r"\bSTL\b", checked), "it spills registers"


@pytest.mark.parametrize(
    "name", sample(GROUPED, lambda name: (tiling(GROUPED[name][0]), GROUPED[name][2], "-up" in name))
)
def test_a_grouped_config(name):
    config, dtype, promote, fusion = GROUPED[name]
    terms = {"up": [Gate(activation="silu")], "down": [RowWeight(BF16)]}.get(fusion, [])
    gather = torch.int64 if fusion == "up" else None
    spec = specify(Variant.usual(dtype, *terms, promote=promote, form=Form.RAGGED_M, gather=gather), config)

    code = machine_code(spec)

    assert_is_a_hopper_matmul(code, spec)
    if config.level:
        assert not re.search(r"\bSTL\b", code), "it spills registers"


@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize(
    "variant",
    [
        Variant(torch.int8, torch.int8, Epilogue(BF16, (ZeroPoint(INT32, INT32), RowScale(FP32), ColumnScale(FP32)))),
        Variant.usual(E4M3, promote=True, format=Blockwise()),
        Variant.usual(BF16, Bias(BF16), form=Form.MERGED, members=3),
        Variant.usual(BF16, Gate(activation="silu"), k_major=(True, True, False)),
    ],
    ids=["int8", "blockwise", "merged", "dual"],
)
def test_the_variants(variant, m):
    problem = Problem(m, 4096, 4096, variant.promote, sides=variant.epilogue.sides, k_major=variant.k_major)
    spec = specify(variant, choose(132, problem))

    assert_is_a_hopper_matmul(machine_code(spec), spec)


_PACKED = [name for name, (config, bits) in PACKED.items() if bits == 4 or config.tile_m == 8]


@pytest.mark.parametrize("name", sample(_PACKED, lambda name: (tiling(PACKED[name][0]), PACKED[name][1])))
def test_a_packed_config(name):
    config, bits = PACKED[name]
    spec = specify(Variant.usual(BF16, format=Packed(bits, True, 128, BF16, torch.int16)), config)

    code = machine_code(spec)

    assert_is_a_hopper_matmul(code, spec)
    assert not re.search(r"\bSTL\b", code), "it spills registers"


_GATE = Gate(activation="silu")
_EXPERTS = {"form": Form.RAGGED_M, "gather": torch.int64}


@pytest.mark.parametrize(
    ("packed", "terms", "fields"),
    [
        (Packed(4, False, 32, torch.uint8, None, "mxfp4"), [replace(_GATE, interleaved=True)], _EXPERTS),
        (Packed(4, False, 16, E4M3, None, "nvfp4"), [ColumnScale(FP32)], {"form": Form.MERGED, "members": 3}),
        (Packed(4, False, 64, FP32, None, "nf4"), [], {}),
        (Packed(8, False, 0, FP32, None, "fp8"), [ColumnScale(FP32)], {"form": Form.RAGGED_M}),
        (Packed(4, False, 128, INT32, None, "tinygemm"), [_GATE], {}),
    ],
    ids=["mxfp4-experts", "nvfp4-merged", "nf4", "fp8-experts", "tinygemm-gated"],
)
def test_every_encoding(packed, terms, fields):
    variant = Variant.usual(BF16, *terms, format=packed, **fields)
    sides, is_grouped = variant.epilogue.sides, variant.form == Form.RAGGED_M
    problem = Problem(1, 5760, 5760, False, 32, sides, row_tiles=4)
    spec = specify(variant, choose_packed_grouped(problem) if is_grouped else choose_packed(132, 1, 4096, 4096, sides))

    code = machine_code(spec)

    assert_is_a_hopper_matmul(code, spec)
    assert not re.search(r"\bSTL\b", code), "it spills registers"


@pytest.mark.parametrize("scales", Scales, ids=lambda scales: scales.name)
def test_the_row_kernels(scales):
    weight = None if scales in (Scales.MEASURE, Scales.TENSOR) else BF16
    code = machine_code(
        RowSpec(BF16, BF16 if scales == Scales.NONE else E4M3, weight, scales, runs=2, resident=True, aligned=True)
    )

    assert "LDG.E.128" in code and not re.search(r"\bSTL\b", code)


@pytest.mark.parametrize("form", [Form.BATCHED, Form.RAGGED_K, Form.LIST], ids=lambda form: form.name)
@pytest.mark.parametrize("k_major", [(True, False), (False, True)], ids=["n-major", "m-major"])
def test_the_other_forms_and_layouts(form, k_major):
    spec = specify(Variant.usual(BF16, form=form, k_major=k_major), deepest(128, 256, cluster_n=2, store_buffers=2))

    assert_is_a_hopper_matmul(machine_code(spec), spec)
    if form == Form.LIST:
        assert "cutlass_ops_list_table" in machine_code(TableSpec(spec, 8))


@pytest.mark.parametrize("name", sample(DECODE, lambda name: DECODE[name].name))
def test_a_decode_config(name):
    code = machine_code(DECODE[name])

    assert "HMMA" in code and "LDGSTS" in code
    assert_registers_suffice(code, "decode_", 128)


@pytest.mark.parametrize("rows", [16, 32])
def test_latent_decode(rows):
    code = machine_code(decode.choose(Features(BF16, BF16, 512, INT32, page_table=INT32, rope=64), rows, 16))

    assert "HMMA" in code and not re.search(r"\bSTL\b", code)


def test_decode_with_every_feature():
    features = Features(
        torch.float16, torch.float8_e5m2, 72, torch.int64, torch.float32, torch.int64, BF16, softcap=True
    )

    code = machine_code(decode.choose(features, 4, 8))

    assert all(f"cutlass_ops_{name}" in code for name in ("mask_plan", "sm90_decode", "combine_splits"))
    assert_registers_suffice(code, "decode_", 128)


@pytest.mark.parametrize("name", sample(PREFILL, lambda name: (PREFILL[name][0].name, PREFILL[name][1] == "paged")))
def test_a_prefill_config(name):
    code = machine_code(PREFILL[name][0])

    assert code.count("WARPGROUP.DEPBAR") <= 5 < code.count("HGMMA")  # The assembler has not put a wait after each.
    assert not early_uses(code)
    assert_registers_suffice(code, "attention_", 168)
    # Under DSL 4.9 the warps that copy pages keep two addresses on the stack. Their code comes first.
    checked = code[code.index("USETMAXREG.TRY_ALLOC") :] if PREFILL[name][1] == "paged" else code
    assert checked.count("HGMMA") == code.count("HGMMA")
    assert not re.search(r"\bSTL\b", checked), "it spills registers"


def test_prefill_with_narrower_values_and_a_softcap():
    code = machine_code(prefill.choose(Features(BF16, BF16, 192, softcap=True, narrow_values=128)))

    assert code.count("WARPGROUP.DEPBAR") <= 5 and not re.search(r"\bSTL\b", code)
    assert_registers_suffice(code, "attention_", 168)


def test_prefill_with_every_feature():
    features = Features(torch.float16, torch.float16, 72, torch.int64, torch.float16, torch.int64)

    code = machine_code(prefill.choose(features, False, True, True, True))

    assert "cutlass_ops_mask_plan" in code and code.count("WARPGROUP.DEPBAR") <= 5
    assert_registers_suffice(code, "attention_", 168)
