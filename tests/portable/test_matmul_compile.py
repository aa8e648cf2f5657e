"""The Triton matmul, compiled for cards that are not there, and the choice of its config."""

import re
import subprocess
from functools import partial
from unittest import mock

import pytest
import torch
import triton

from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.portable.gemm import compiler, heuristics, launch
from cutlass_ops.kernels.portable.gemm.spec import Config, Stage, Variant
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import NAMED_ARCHS, capability, named_target
from tests.helpers import BF16, E4M3
from tests.portable.matmuls import CASES, EVERY_CONFIG, grouped, in_config

FP8 = Variant(E4M3, E4M3, Epilogue(BF16))


class _LastLaunch(Exception):
    """Ends a case before it judges a result that nothing has computed."""


def compiled(arch, case, pick=None):
    """The kernels that a case would launch. `pick` takes one of the configs that can be chosen."""
    kernels = []

    def run(kernel, grid, args, spec, device):
        kernels.append(compiler.build(kernel, args, spec, capability(arch)))
        if spec is not None and spec.stage is not Stage.SPLIT:
            raise _LastLaunch

    def choose(target, variant, *sizes):
        return pick(heuristics.candidates(arch, variant)) if pick else heuristics.choose(target, variant, *sizes)

    with (
        mock.patch.object(dispatch, "kernel_for", lambda op, _: partial(launch.launch)),
        mock.patch.object(dispatch, "target_of", lambda _: named_target(arch)),
        mock.patch.object(launch, "choose", choose),
        mock.patch.object(compiler, "run", run),
        pytest.raises(_LastLaunch),
    ):
        case("cpu")
    assert all(kernel.metadata.shared <= heuristics.shared_memory(arch) for kernel in kernels)
    return kernels


def spilled_bytes(kernel, folder):
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(
    "arch, case, instruction",
    [
        ("sm80", "fp8-fast", "m16n8k16.row.col.f32.f16.f16"),
        ("sm80", "int8", "m16n8k32.row.col.satfinite.s32.s8.s8"),
        ("sm86", "weight-gradient", "m16n8k16.row.col.f32.bf16.bf16"),
        ("sm89", "fp8", "m16n8k32.row.col.f32.e4m3.e4m3"),
        ("sm89", "mixed", "m16n8k16.row.col.f32.bf16.bf16"),
        ("sm90", "fp8", "m64n128k32.f32.e4m3.e4m3"),
        ("sm90", "fp8-fast", "m64n256k32.f32.e4m3.e4m3"),
        ("sm90", "experts-interleaved", "m64n64k16.f32.bf16.bf16"),
        ("sm100", "fp8-fast", "tcgen05.mma"),
        ("sm120", "experts", "m16n8k16.row.col.f32.bf16.bf16"),
        ("sm120", "experts-blockwise", "m16n8k32.row.col.f32.e4m3.e4m3"),
    ],
)
def test_the_largest_tile_fits_and_is_pipelined_into_the_tensor_cores(arch, case, instruction, tmp_path):
    (kernel,) = compiled(arch, EVERY_CONFIG[case], lambda configs: configs[-1])
    assert instruction in kernel.asm["ptx"]
    assert "cp.async.cg" in kernel.asm["ptx"]
    assert spilled_bytes(kernel, tmp_path) == 0


@pytest.mark.parametrize(
    "arch, case",
    [
        ("sm80", "fp8-to-e4m3"),
        ("sm80", "grouped-2Dx2D"),
        ("sm80", "mixed-8-bits-ends-in-a-chunk"),
        ("sm80", "mixed-nf4"),
        ("sm86", "mixed-gated"),
        ("sm89", "mixed-experts-interleaved"),
        ("sm89", "fp8-odd-sizes"),
        ("sm89", "merged-split"),
        ("sm120", "int8-zero-point"),
        ("sm120", "list-fused"),
    ],
)
def test_each_form_compiles_and_fits(arch, case):
    assert all("cutlass_ops" in kernel.name for kernel in compiled(arch, CASES[case]))


@pytest.mark.parametrize("arch", ["sm89", "sm90"])
def test_exact_sums_are_added_outside_the_tensor_cores(arch):
    (kernel,) = compiled(arch, CASES["grouped-3Dx3D"])
    loop = re.search(r"scf\.for.*scf\.yield", kernel.asm["ttir"], re.DOTALL)[0]
    assert loop.count("arith.addf") == loop.count("tt.dot") == 2


@pytest.mark.parametrize("form", ["2Dx2D", "2Dx3D"])
def test_bare_fp32_sums_keep_their_multiplies(form, tmp_path):
    (kernel,) = compiled("sm90", partial(grouped, form=form, out_dtype=torch.float32))
    (path := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])

    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)

    assert re.search(r"HGMMA\S+ R\d", code)


@pytest.mark.parametrize("arch", NAMED_ARCHS)
@pytest.mark.parametrize("variant", [FP8, Variant(BF16, BF16, Epilogue(BF16, (Gate(),)))], ids=["fp8", "gated"])
def test_the_stages_of_every_config_fit(arch, variant):
    for config in heuristics.candidates(arch, variant):
        assert config.stages * (config.tile_m + config.tile_n) * config.depth <= heuristics.shared_memory(arch)


def test_k_is_split_only_where_it_is_long_and_tiles_are_few():
    choose = partial(heuristics.choose, named_target("sm90"), FP8)
    assert choose(1, 4096, 14336).splits > 1
    assert choose(1, 4096, 512).splits == choose(1, 28672, 14336).splits == choose(4096, 4096, 14336).splits == 1


@pytest.mark.parametrize("config", [Config(64, 64, depth=256), Config(64, 64, splits=9)], ids=lambda x: x.name)
def test_a_config_that_would_change_the_result_is_refused(config):
    with pytest.raises(ValueError, match=f"config is {config.name}; it must be"):
        compiled("sm90", partial(in_config, config, CASES["fp8"]))


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm120"])
def test_stock_stays_wherever_it_has_a_kernel(arch):
    stays = partial(launch.loses_to_stock, named_target(arch), m=16, n=4096, k=4096)
    assert stays(op="mm", dtype=BF16) and stays(op="scaled_mm", dtype=torch.int8)
    assert bool(stays(op="scaled_mm", dtype=E4M3)) == bool(stays(op="dual_mm", dtype=E4M3)) == (arch != "sm80")
    assert bool(stays(op="grouped_mm", groups=8, dtype=BF16)) == (arch == "sm90")
