"""`grouped_mm` on the experts of MoE models, against PyTorch's grouped matmuls and, if it is installed, QuACK's."""

import functools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench.baselines import QUACK, Adapter, like, max_autotune, quack
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.inputs import Inputs, dtype_of, tolerance
from cutlass_ops.bench.kernel_case import KernelCase, Problem


@dataclass(frozen=True)
class Experts(KernelCase):
    groups: int
    n: int
    k: int
    tokens: int
    mode: str
    call: str = "stacked"  # or "list", or "fused": with a gather, a silu gate and routing weights

    counted = (QUACK,)

    def routing(self) -> tuple[Tensor, Tensor]:
        """Returns how many rows each expert gets, and each row's token. Some experts are more popular than others."""
        rng = torch.Generator().manual_seed(0)
        popularity = 0.5 * torch.randn(self.groups, generator=rng)
        top = 2 if self.groups <= 8 else 8  # as in Mixtral, and in the others
        chosen = (torch.randn(self.tokens, self.groups, generator=rng) + popularity).topk(top).indices.flatten()
        return chosen.bincount(minlength=self.groups), chosen.argsort(stable=True) // top

    def optional_baselines(self) -> dict[str, Adapter]:
        others = {QUACK: quack.grouped_mm} if self.mode == "bf16" else {}
        return max_autotune(_stock) | others if self.call == "stacked" else {}

    def problem(self, make: Inputs) -> Problem:
        n, k, dtype, device = self.n, self.k, dtype_of(self.mode), make.device
        sizes, token_of_row = self.routing()
        offs, gather = sizes.cumsum(0).to(device, torch.int32), token_of_row.to(device)
        weight_bytes = int(sizes.count_nonzero()) * n * k * dtype.itemsize  # An expert without a row is not read.
        weights = [b for (b,) in make.rotation(_weights(self.groups, n, k, dtype, device), nbytes=weight_bytes)]
        tokens = make.activations(self.tokens, k, self.mode)
        a = tokens.float()[gather].to(dtype)
        token_scale = scale_a = scale_b = None
        if self.mode != "bf16":
            token_scale, scale_b = make.scales(k, self.tokens), make.scales(k, self.groups, n)
            scale_a = token_scale[gather]

        def sums() -> Tensor:
            out = torch.cat([x @ b.float() for x, b in zip(a.float().split(sizes.tolist()), weights[0], strict=True)])
            if scale_a is None or scale_b is None:
                return out
            return out.mul_(scale_a[:, None]).mul_(scale_b.repeat_interleave(sizes.to(device), 0))

        ours = partial(cutlass_ops.grouped_mm, fast_accum=self.mode == "fast")
        plain = [partial(ours, a, b, offs, scale_a=scale_a, scale_b=scale_b) for b in weights]
        problem = Problem(plain, {}, sums, tolerance(self.mode, k), weight_bytes + a.nbytes + 2 * len(a) * n)
        if self.call == "stacked":
            problem.baselines = {"torch": like(plain, _stock)}
        elif self.call == "list":
            rows = {"a": _separate(a, sizes), "scale_a": _separate(scale_a, sizes), "scale_b": _separate(scale_b)}
            problem.ours, problem.easier = [partial(ours, b=_separate(b), **rows) for b in weights], {"stacked": plain}
            problem.comparable = lambda result: torch.cat(result) if isinstance(result, list) else result
        else:
            row_weight = make.around(1, len(a)).bfloat16()
            fused = partial(ours, tokens, offs=offs, scale_a=token_scale, scale_b=scale_b, gather=gather)
            problem.ours = [partial(fused, b, activation="silu", gated=True, row_weight=row_weight) for b in weights]
            problem.easier = {"unfused": plain}  # The matmul alone, on rows that are already gathered.

            def finished(result: Tensor) -> Tensor:
                gate, up = result.float().chunk(2, 1)
                return F.silu(gate) * up * row_weight[:, None] if result.shape[1] == n else result

            problem.comparable, problem.expected = finished, lambda: finished(sums())
            problem.tolerance *= 2  # The gate multiplies two sums.
            problem.floor_bytes = weight_bytes + tokens.nbytes + len(a) * n
        return problem


@functools.lru_cache(maxsize=1)
def _weights(groups: int, n: int, k: int, dtype: torch.dtype, device: str) -> Tensor:
    """Returns `[G, K, N]` with K innermost. They take gigabytes, so the cases that share them run together."""
    rng = torch.Generator(device).manual_seed(1)
    return torch.randn(groups, n, k, generator=rng, dtype=torch.bfloat16, device=device).to(dtype).mT


def _separate(tensor: Tensor | None, sizes: Tensor | None = None) -> Any:
    """Returns an allocation for each group: of so many rows, or by default of one entry of the first dimension."""
    if tensor is None:
        return None
    return [part.clone() for part in (tensor.unbind() if sizes is None else tensor.split(sizes.tolist()))]


def _stock(a: Tensor, b: Tensor, offs: Tensor, scale_a: Any, scale_b: Any, fast_accum: bool) -> Tensor:
    if scale_a is None:
        return torch._grouped_mm(a, b, offs)
    return torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


# G, N, K of Mixtral's gate and up, Qwen3-30B-A3B's gate and up and its down, and a share of DeepSeek-V3's gate and up.
MIXTRAL, QWEN_UP, QWEN_DOWN, DEEPSEEK = (8, 28672, 4096), (128, 1536, 2048), (128, 2048, 768), (32, 4096, 7168)
TOKENS = (8, 128, 4096)  # two sizes of decoding, and a prefill


def _stacked(tokens: tuple[int, ...], *modes: str) -> list[Experts]:
    shapes = MIXTRAL, QWEN_UP, QWEN_DOWN, DEEPSEEK
    return [Experts(*shape, count, mode) for shape in shapes for mode in modes for count in tokens]


_LISTED = (MIXTRAL, "fast"), (QWEN_UP, "exact"), (QWEN_DOWN, "bf16")
_LISTS = [Experts(*shape, count, mode, "list") for shape, mode in _LISTED for count in TOKENS]
_FUSED = [Experts(*QWEN_UP, count, mode, "fused") for mode in ("fast", "bf16") for count in TOKENS]

SUITE = Suite(
    "grouped",
    "grouped_mm against torch._scaled_grouped_mm, or in bf16 torch._grouped_mm and, if it is there, QuACK",
    [
        Target("FP8, decode", _stacked(TOKENS[:2], "fast", "exact"), 1.22),
        Target("FP8, prefill, fast", _stacked(TOKENS[2:], "fast"), 1.35),
        Target("FP8, prefill, exact", _stacked(TOKENS[2:], "exact"), 1.9),
        Target("bf16", _stacked(TOKENS, "bf16"), 1.05),
        Target("lists, over ours stacked", _LISTS, 1 / 1.05, versus="stacked"),
        Target("gather, gate and weights, over our bare matmul", _FUSED, versus="unfused"),
    ],
    sorted(
        _stacked(TOKENS, "fast", "exact", "bf16") + _LISTS + _FUSED, key=lambda x: (x.groups, x.n, x.mode == "bf16")
    ),
)
