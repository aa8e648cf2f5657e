"""Runs Hopper's launchers on the property tests' cases without a GPU, and counts the kernels that they ask for.

    CUTLASS_OPS_PROPERTY_CASES=5000 python -m tests.property.dry_run [--compile]

With `--compile` they go into the cache, so that a GPU need not wait for them.
"""

import collections
import contextlib
import importlib
import sys
from unittest import mock

import torch

from cutlass_ops.kernels.runtime import compiler, dispatch
from cutlass_ops.kernels.runtime.target import named_target
from cutlass_ops.kernels.sm90.gemm import dense
from cutlass_ops.kernels.sm90.rows import config as rows
from tests.property.cases import OPS, VARIANTS, cases_of

_ASK_FOR_THE_CARD = (
    "sm90.gemm.dense", "sm90.grouped_mm", "sm90.grouped_mm_list", "sm90.attention", "common.attention.decode_host",
)  # fmt: skip


@contextlib.contextmanager
def hopper_launchers():
    """They run on CPU tensors, and launch nothing. Gives the spec of each launch."""
    specs, target = [], named_target("sm90")
    modules = [importlib.import_module(f"cutlass_ops.kernels.{name}") for name in _ASK_FOR_THE_CARD]
    patches = [
        *((module, "gpu_target", lambda index: target) for module in modules),
        (dispatch, "kernel_for", lambda op, device: dispatch.kernel_module(op, target).launch),
        (compiler, "load", lambda spec: lambda arguments, stream: specs.append(spec)),
        (torch._C, "_cuda_getDevice", lambda: -1),
        (torch._C, "_cuda_getCurrentRawStream", lambda device: 0),
        (dense, "prepare", dense.prepare.__wrapped__),
        (rows, "_prepare", rows._prepare.__wrapped__),
    ]  # fmt: skip
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield specs


def specs_of(case):
    with hopper_launchers() as specs:
        try:
            OPS[case.op].public(**case.inputs)
        except Exception as error:
            error.add_note(str(case))
            raise
    return specs


def main():
    kernels, cases = collections.defaultdict(dict), collections.Counter()
    for variant in VARIANTS:
        for case in cases_of(variant):
            kernels[case.op] |= dict.fromkeys(specs_of(case))
            cases[case.op] += 1
    for op, specs in kernels.items():
        print(f"{op}: {cases[op]} cases, {len(specs)} kernels")
    distinct = dict.fromkeys(spec for specs in kernels.values() for spec in specs)
    print(f"in all: {cases.total()} cases, {len(distinct)} kernels", flush=True)
    for spec in distinct if "--compile" in sys.argv else ():
        compiler.build(spec)


if __name__ == "__main__":
    main()
