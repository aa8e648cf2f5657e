"""`mixed_mm` on 4-bit and 8-bit weights, against PyTorch's tinygemm and against cuBLAS on the weights in bf16."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Calls, Contest, KernelCase, run_contests
from cutlass_ops.ops.mixed_mm import mixed_mm
from cutlass_ops.packing.pack import pack_weight
from cutlass_ops.tuning.timing import rotated

GROUP = 128
_MAX_TINYGEMM_ROWS = 256  # With more it is many times slower than cuBLAS, and takes long to time.
_TINYGEMM_K_TILES = 8


@dataclass(frozen=True)
class Mixed(KernelCase):
    m: int
    n: int
    k: int
    bits: int  # 4: unsigned, with a scale and a zero for each group. 8: signed, with a scale for each column.

    label = "mixed"

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        n, k = self.n, self.k
        a = operands.activations(self.m, k, "bf16", device)
        zeros = None
        if self.bits == 4:
            q = torch.randint(16, (n, k), dtype=torch.uint8, device=device).T
            zeros = torch.randint(6, 11, (k // GROUP, n), dtype=torch.uint8, device=device)
        else:
            q = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device).T
        groups = 1 if zeros is None else len(zeros)
        scales = ((0.5 + torch.rand(groups, n, device=device)) * 2.0 ** (2 - self.bits)).bfloat16()
        centred = q.float().unflatten(0, (groups, -1)) - (0 if zeros is None else zeros[:, None])
        wide = (centred * scales[:, None]).flatten(0, 1)

        packed = pack_weight(q, scales, zeros, bits=self.bits)
        nbytes = n * k * self.bits // 8
        weights = [copy.deepcopy(packed) for _ in range(copies(nbytes))]
        bf16 = wide.bfloat16().T.contiguous().T
        rivals: dict[str, Calls] = {"cublas": [partial(torch.mm, a, b) for b in rotated(bf16, copies(bf16.nbytes))]}
        if zeros is not None and self.m <= _MAX_TINYGEMM_ROWS:
            rivals["tinygemm"] = _tinygemm(a, q, scales, zeros, len(weights))
        return Contest(
            ours=[partial(mixed_mm, a, weight) for weight in weights],
            rivals=rivals,
            expected=lambda: a.float() @ wide,
            tolerance=2**-7,  # The weights are rounded to bf16, and so is the result.
            floor_bytes=operands.floor_bytes(a, nbytes + scales.nbytes, n),
        )


def _tinygemm(a: Tensor, q: Tensor, scales: Tensor, zeros: Tensor, copies: int) -> Calls:
    """Its weight is `(q - 8) * scale + offset`."""
    scales_and_offsets = torch.stack([scales, ((8 - zeros.float()) * scales).bfloat16()], -1)

    @functools.cache
    def weights() -> list[Tensor]:  # At the first call, where a refusal costs only this rival.
        pairs = (q.T[:, ::2] << 4 | q.T[:, 1::2]).contiguous()
        return rotated(torch._convert_weight_to_int4pack(pairs, _TINYGEMM_K_TILES), copies)

    def call(index: int) -> Tensor:
        return torch._weight_int4pack_mm(a, weights()[index], GROUP, scales_and_offsets)

    return [partial(call, index) for index in range(copies)]


SUITE = Suite(
    "mixed",
    "mixed_mm against the faster of tinygemm and cuBLAS in bf16",
    run_contests,
    [Mixed(m, *operands.MLP, bits) for bits in (4, 8) for m in operands.MLP_ROWS],
    [
        Target(f"int4, groups of {GROUP}", lambda case: case.bits == 4, 1.35),
        Target("int8, a scale for each column", lambda case: case.bits == 8),
    ],
)
