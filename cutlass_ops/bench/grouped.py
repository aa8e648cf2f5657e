"""`grouped_mm` on the experts of MoE models, against PyTorch's grouped matmuls and, if it is installed, QuACK's."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.bench.rivals import inductor, quack
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE, QUACK, Adapter
from cutlass_ops.ops.grouped import reference
from cutlass_ops.tuning.timing import rotated

_FEW_EXPERTS = 8  # Models with so few send a token to 2 of them, and the others to 8.


@dataclass(frozen=True)
class Experts(KernelCase):
    groups: int
    n: int
    k: int
    tokens: int
    mode: str  # "bf16", or FP8's accumulation: "fast" or "exact"
    call: str = "stacked"  # or "list", or "fused": with a gather, a silu gate and routing weights

    named_in_goal = (QUACK,)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.mode == "bf16" else torch.float8_e4m3fn

    def routing(self) -> tuple[Tensor, Tensor]:
        """How many rows each expert gets, and each row's token. Some experts are more popular than others."""
        rng = torch.Generator().manual_seed(0)
        popularity = 0.5 * torch.randn(self.groups, generator=rng)
        top = 2 if self.groups <= _FEW_EXPERTS else 8
        chosen = (torch.randn(self.tokens, self.groups, generator=rng) + popularity).topk(top).indices.flatten()
        return chosen.bincount(minlength=self.groups), chosen.argsort(stable=True) // top

    @property
    def weight_bytes(self) -> int:
        """Of the experts that get a row. The others' weights need not be read."""
        return int(self.routing()[0].count_nonzero()) * self.n * self.k * self.dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        rows = len(self.routing()[1])
        rows_read, width = (self.tokens, self.n // 2) if self.call == "fused" else (rows, self.n)
        return self.weight_bytes + rows_read * self.k * self.dtype.itemsize + 2 * rows * width

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        if self.call != "stacked":
            return {}
        tuned = {MAX_AUTOTUNE: inductor.max_autotune(_stock)}
        return tuned | ({QUACK: quack.grouped_mm} if self.mode == "bf16" else {})

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        sizes, token_of_row = self.routing()
        offs, gather = sizes.cumsum(0).to(device, torch.int32), token_of_row.to(device)
        weights = rotated(_weights(self.groups, self.n, self.k, self.dtype, device), copies(self.weight_bytes))
        tokens = torch.randn(self.tokens, self.k, device=device)
        token_scale = scale_a = scale_b = None
        if self.mode == "bf16":
            tokens *= self.k**-0.5
        else:
            shapes = (self.tokens,), (self.groups, self.n)
            token_scale, scale_b = (operands.scales(shape, self.k, device) for shape in shapes)
            scale_a = token_scale[gather]
        a = tokens[gather].to(self.dtype)
        ours = partial(cutlass_ops.grouped_mm, fast_accum=self.mode == "fast")
        plain = [partial(ours, a, b, offs, scale_a=scale_a, scale_b=scale_b) for b in weights]
        sums = partial(reference.stacked, a, weights[0], offs, scale_a, scale_b, None, None, False, None, None)
        contest = Contest(plain, {}, sums, operands.tolerance(self.mode, self.k), self.bytes_moved)

        if self.call == "list":
            rows = {"a": _separate(a, sizes), "scale_a": _separate(scale_a, sizes), "scale_b": _separate(scale_b)}
            contest.ours = [partial(ours, b=_separate(b), **rows) for b in weights]
            contest.baselines = {"stacked": plain}
            contest.comparable = lambda result: torch.cat(result) if isinstance(result, list) else result
        elif self.call == "fused":
            row_weight = (0.5 + torch.rand(len(a), device=device)).bfloat16()
            fused = partial(ours, tokens.to(self.dtype), offs=offs, scale_a=token_scale, scale_b=scale_b, gather=gather)
            contest.ours = [partial(fused, b, activation="silu", gated=True, row_weight=row_weight) for b in weights]
            contest.baselines = {"unfused": plain}  # The matmul alone, on rows that are already gathered.

            def finished(result: Tensor) -> Tensor:
                is_bare = result.shape[1] == self.n
                return reference.activate(result.float(), "silu", True) * row_weight[:, None] if is_bare else result

            contest.comparable, contest.expected = finished, lambda: finished(sums())
            contest.tolerance *= 2  # The gate multiplies two sums.
        else:
            contest.rivals = {"torch": [partial(_stock, *call.args, **call.keywords) for call in plain]}
        return contest


@functools.lru_cache(maxsize=1)
def _weights(groups: int, n: int, k: int, dtype: torch.dtype, device: str) -> Tensor:
    """`[G, K, N]` with K innermost. They take gigabytes, so the table keeps the cases that share them together."""
    rng = torch.Generator(device).manual_seed(1)
    return torch.randn(groups, n, k, generator=rng, dtype=torch.bfloat16, device=device).to(dtype).mT


def _separate(tensor: Tensor | None, sizes: Tensor | None = None) -> Any:
    """An allocation for each group: of so many rows, or by default of one entry of the first dimension."""
    if tensor is None:
        return None
    return [part.clone() for part in (tensor.unbind() if sizes is None else tensor.split(sizes.tolist()))]


def _stock(
    a: Tensor, b: Tensor, offs: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, fast_accum: bool
) -> Tensor:
    if scale_a is None or scale_b is None:
        return torch._grouped_mm(a, b, offs)
    return torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


# G, N, K of Mixtral's gate and up, Qwen3-30B-A3B's gate and up and its down, and a share of DeepSeek-V3's gate and up.
MIXTRAL, QWEN_UP, QWEN_DOWN, DEEPSEEK = (8, 28672, 4096), (128, 1536, 2048), (128, 2048, 768), (32, 4096, 7168)
DECODE, PREFILL = (8, 128), (4096,)  # tokens

STACKED = [
    Experts(*shape, tokens, mode)
    for shape in (MIXTRAL, QWEN_UP, QWEN_DOWN, DEEPSEEK)
    for mode in ("fast", "exact", "bf16")
    for tokens in DECODE + PREFILL
]


def _called(call: str, *chosen: tuple[tuple[int, int, int], str]) -> list[Experts]:
    cases = (case for case in STACKED if ((case.groups, case.n, case.k), case.mode) in chosen)
    return [dataclasses.replace(case, call=call) for case in cases]


LISTS = _called("list", (MIXTRAL, "fast"), (QWEN_UP, "exact"), (QWEN_DOWN, "bf16"))
FUSED = _called("fused", (QWEN_UP, "fast"), (QWEN_UP, "bf16"))


def _stacked(tokens: tuple[int, ...], *modes: str) -> Callable[[Experts], bool]:
    return lambda case: case.call == "stacked" and case.tokens in tokens and case.mode in modes


SUITE = Suite(
    "grouped",
    "grouped_mm against torch._scaled_grouped_mm, or in bf16 the faster of torch._grouped_mm and QuACK",
    run_contests,
    sorted(STACKED + LISTS + FUSED, key=lambda case: (case.groups, case.n, case.mode == "bf16")),
    [
        Target("FP8, decode", _stacked(DECODE, "fast", "exact"), 1.22),
        Target("FP8, prefill, fast", _stacked(PREFILL, "fast"), 1.35),
        Target("FP8, prefill, exact", _stacked(PREFILL, "exact"), 1.9),
        Target("bf16", _stacked(DECODE + PREFILL, "bf16"), 1.05),
        Target("lists, over ours stacked", LISTS.__contains__, 1 / 1.05, versus="stacked"),
        Target("gather, gate and weights, over our bare matmul", FUSED.__contains__, versus="unfused"),
    ],
)
