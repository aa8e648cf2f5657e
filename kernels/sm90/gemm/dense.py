"""The launch of a matmul whose sizes the host knows. What depends only on sizes and dtypes is worked out once."""

from collections.abc import Callable
from typing import Any

import torch

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import Form
from cutlass_ops.kernels.runtime import compiler, tuned
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.gemm import candidates, host
from cutlass_ops.kernels.sm90.gemm.choice import Problem, choose, choose_packed, specify
from cutlass_ops.kernels.sm90.gemm.config import Blockwise, GemmConfig, GemmSpec, Packed


def describe(
    target: Target,
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    fast_accum: bool,
    sides: int = 1,
    blockwise: bool = False,
) -> str:
    problem = Problem(max(m, 1), max(n, 1) * sides, k * dtype.itemsize, host.promotes(dtype, fast_accum), sides=sides)
    return choose(target.sm_count, problem._replace(blockwise=blockwise)).name + "_blockwise" * blockwise


@tuned.remembered
def prepare(
    device: int,
    m: int,
    widths: tuple[int, ...],
    k: int,
    a: torch.dtype,
    b: torch.dtype,
    terms: tuple[Any, ...],
    fast_accum: bool,
    aligned: bool,
    config: GemmConfig | None,
    k_major: tuple[bool, ...] = (True, True),
    blockwise: bool = False,
    form: Form = Form.DENSE,
    groups: int = 1,
    packed: Packed | None = None,
) -> tuple[Callable[..., None], int]:
    """The kernel and its number of clusters. `widths` has each member's, and `terms` the fields of an `Epilogue`."""
    n, epilogue, promote = sum(widths), Epilogue(*terms), host.promotes(a, fast_accum)
    host.check_sizes(m, n, k)
    target = gpu_target(device)
    sm_count = target.sm_count
    problem = Problem(m, n * epilogue.sides, k * a.itemsize, promote, groups, epilogue.sides, k_major, blockwise)
    variant = {"form": form, "k_major": k_major, "blockwise": Blockwise() if blockwise else None, "packed": packed}

    def spec_of(config: GemmConfig) -> GemmSpec:
        return specify(config, a, b, epilogue, promote, aligned, members=len(widths), **variant)

    spec = tuned.pick(
        target, config, choose_packed(sm_count, m, n, k) if packed else choose(sm_count, problem),
        lambda: candidates.packed(m, k) if packed else candidates.dense(sm_count, problem), spec_of,
        kernel="sm90_gemm", form=form, problem=problem, a=a, b=b, epilogue=epilogue, packed=packed,
        widths=widths if form == Form.MERGED else None,
    )  # fmt: skip
    return compiler.load(spec), spec.clusters(sm_count, groups * sum(spec.tiles(m, width) for width in widths))
