"""QuACK's kernels, untuned, on the arguments of our calls."""

from functools import partial

import torch
import torch.nn.functional as F

from cutlass_ops.bench.baselines import Baseline, Calls
from cutlass_ops.bench.reference import EPS


def mm(ours: Calls) -> Baseline:
    from quack.gemm_interface import gemm

    return Baseline([partial(gemm, *call.args, tuned=False) for call in ours])


def grouped_mm(ours: Calls) -> Baseline:
    from quack.gemm_interface import gemm

    a, _, offs = ours[0].args
    bounds = F.pad(offs, (1, 0))
    return Baseline([partial(gemm, a, call.args[1], cu_seqlens_m=bounds, tuned=False) for call in ours])


def dual_mm(ours: Calls) -> Baseline:
    """Its one weight has the gate in the even columns, and it returns the sums beside the gated result."""
    from quack.gemm_interface import gemm_gated

    swiglu = partial(gemm_gated, activation="swiglu", store_preact=False, tuned=False)
    inputs = (call.args for call in ours)
    calls = [partial(swiglu, a, torch.stack([gate.T, up.T], 1).flatten(0, 1).T) for a, gate, up in inputs]
    return Baseline(calls, lambda result: result[1])


def rms_norm(ours: Calls) -> Baseline:
    from quack import rmsnorm

    return Baseline([partial(rmsnorm, *call.args, eps=EPS) for call in ours])
