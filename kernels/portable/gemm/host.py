"""What the launchers share: reading layouts off tensors, and going from a variant to launches. Nothing is copied."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue, Gate
from cutlass_ops.kernels.common.gemm_arguments import Form
from cutlass_ops.kernels.portable.gemm import compiler
from cutlass_ops.kernels.portable.gemm.arguments import Arguments
from cutlass_ops.kernels.portable.gemm.choice import choose, to_try
from cutlass_ops.kernels.portable.gemm.kernel import cutlass_ops_matmul
from cutlass_ops.kernels.portable.gemm.spec import MAX_SPLITS, SCALE_BLOCK, Config, Layout, Spec, Stage, Variant
from cutlass_ops.kernels.runtime import cache, tuned
from cutlass_ops.kernels.runtime.layout import ALIGNMENT, has_aligned_rows
from cutlass_ops.kernels.runtime.target import Target, capability, target_of

INTERPRETER = Target("sm0", 16, "Triton's interpreter")
STOCK_IS_AS_FAST = "the Triton kernel is not known to be faster than PyTorch's"


def target_for(device: torch.device) -> Target:
    return target_of(device) or INTERPRETER


def is_in_runs(matrix: Tensor) -> bool:
    """Whether its last dimension is made of whole, aligned runs of 16 bytes."""
    return matrix.shape[-1] * matrix.itemsize % ALIGNMENT == 0 and has_aligned_rows(matrix)


def layout_of(operands: Iterable[Tensor]) -> Layout:
    """The one that all of these `[..., rows, K]` have."""
    operands = [operand for operand in operands if operand.shape[-1]]
    if all(map(is_in_runs, operands)):
        return Layout.K_MAJOR
    return Layout.ROW_MAJOR if all(is_in_runs(operand.mT) for operand in operands) else Layout.STRIDED


def weights_of(b: Tensor, gated: bool) -> list[Tensor]:
    """What must be in a layout for `[..., K, N]` to be read in it. The second half of a gate must start on a run."""
    return [b.mT, b[..., : b.shape[-1] // 2].mT] if gated else [b.mT]


def access(layouts: Sequence[Layout], outputs: Iterable[Tensor | None]) -> tuple[tuple[Layout, ...], bool]:
    """A variant's `layouts` and `aligned`, from those of `a` and of each side. One kernel serves all odd operands."""
    if Layout.STRIDED in layouts:
        return (Layout.STRIDED,) * 3, False
    return (layouts[0], layouts[1], layouts[-1]), all(out is None or is_in_runs(out) for out in outputs)


def describe(target: Target, variant: Variant, m: int, n: int, k: int, groups: int = 1) -> str:
    return choose(target, variant, m, n, k, groups).name


def specify(
    device: torch.device, variant: Variant, config: Config | None, m: int, n: int, k: int, groups: int = 1
) -> Spec:
    """`config` overrides the choice of one."""
    return _specify(target_for(device), variant, config, m, n, k, groups)


@tuned.remembered
def _specify(target: Target, variant: Variant, config: Config | None, m: int, n: int, k: int, groups: int) -> Spec:
    return tuned.pick(
        target, config, choose(target, variant, m, n, k, groups), lambda: to_try(target, variant, m, n, k, groups),
        functools.partial(spec_for, target.arch, variant),
        kernel="triton_gemm", m=m, n=n, k=k, groups=groups, variant=variant,
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def spec_for(arch: str, variant: Variant, config: Config) -> Spec:
    columns = config.tile_n // variant.epilogue.sides
    if (variant.promotes and config.depth > SCALE_BLOCK) or (variant.blockwise and columns > SCALE_BLOCK):
        raise ValueError(f"config is {config.name}; it must be within a block of {SCALE_BLOCK} for exact FP8 sums")
    if config.splits > (MAX_SPLITS if variant.form in (Form.DENSE, Form.BATCHED, Form.MERGED) else 1):
        raise ValueError(f"config is {config.name}; it must be in at most {MAX_SPLITS} splits, or one if grouped")
    if variant.packed:
        config = replace(config, depth=128)
    terms = {field.name: getattr(variant, field.name) for field in fields(Variant)}
    return Spec(**terms, capability=capability(arch), config=config, source=cache.source_digest()[:16])


@functools.lru_cache(maxsize=1024)
def stages_of(spec: Spec) -> tuple[Spec, Spec]:
    """Of a split matmul. The number of splits is an argument, and the first stage has no use for the epilogue."""
    spec = replace(spec, config=replace(spec.config, splits=1))
    bare = Epilogue(torch.float32, gated=spec.epilogue.gated, gate=Gate(spec.epilogue.gate.interleaved))
    return replace(spec, stage=Stage.SPLIT, epilogue=bare, aligned=False), replace(spec, stage=Stage.FINISH)


def launch(spec: Spec, tiles: int, args: Arguments, device: torch.device) -> None:
    splits = spec.config.splits
    if splits == 1:
        compiler.run(cutlass_ops_matmul, (tiles, 1), args, spec, device)
        return
    workspace = torch.empty(tiles * splits * spec.config.tile_m * spec.config.tile_n, dtype=torch.int32, device=device)
    args = args._replace(splits=splits, workspace=workspace.data_ptr())
    split, finish = stages_of(spec)
    compiler.run(cutlass_ops_matmul, (tiles, splits), args, split, device)
    compiler.run(cutlass_ops_matmul, (tiles, 1), args, finish, device)
