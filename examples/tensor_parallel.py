"""Shards a decoder layer over the ranks with DTensor, compiles a decode step, and checks it against the whole layer.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

Each rank takes a GPU. With fewer GPUs than ranks it runs on the CPU, over gloo. Nothing is downloaded.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cutlass_ops

HEADS, KV_HEADS, HEAD_SIZE = 16, 8, 64
WIDTH = HEADS * HEAD_SIZE
BATCH, CAPACITY, FILLED = 4, 1024, 700
TOLERANCE = 2**-6  # a few roundings to bf16


class Layer(nn.Module):
    """Plain PyTorch. It counts its heads with -1, so that it also runs on a rank's share of them."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        q = self.query(x).view(BATCH, -1, 1, HEAD_SIZE)
        attended = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask, scale=1.0, enable_gqa=True)
        x = self.out(attended.flatten(1))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@torch.no_grad()
def main() -> None:
    if "RANK" not in os.environ:
        sys.exit(f"Start this with: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if KV_HEADS % ranks:
        sys.exit(f"There are {ranks} ranks; their number must divide the {KV_HEADS} KV heads.")
    say = print if rank == 0 else lambda *_: None
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        say("Fewer GPUs than ranks: the ops run their PyTorch references on the CPU.")
        os.environ.setdefault("CUTLASS_OPS_ROUTE", "always")  # By default, only what gets faster is routed.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (ranks,))

    torch.manual_seed(0)  # Every rank draws the same layer and the same inputs.
    layer = Layer().to(device, torch.bfloat16)
    x = torch.randn(BATCH, WIDTH).to(device, torch.bfloat16)
    keys, values = torch.randn(2, BATCH, KV_HEADS, CAPACITY, HEAD_SIZE).to(device, torch.bfloat16)
    mask = torch.arange(CAPACITY, device=device).view(1, 1, 1, -1) < FILLED
    whole = layer(x, keys, values, mask).float()

    by_column, by_row = ("query", "gate", "up"), ("out", "down")
    plan = {name: ColwiseParallel() for name in by_column} | {name: RowwiseParallel() for name in by_row}
    parallelize_module(layer, mesh, plan)
    own_keys, own_values = (cache.chunk(ranks, dim=1)[rank].contiguous() for cache in (keys, values))

    with cutlass_ops.record() as report:
        result = torch.compile(layer, backend="cutlass_ops")(x, own_keys, own_values, mask).float()
    say(f"Rank 0 of {ranks}, with the shapes of its own share:\n{report}")

    error = ((result - whole).norm(dim=1) / whole.norm(dim=1)).max()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    dist.destroy_process_group()
    if not error <= TOLERANCE:
        sys.exit(f"The result differs from the whole layer's by {error:.1%} in its worst row.")
    say(f"\nMatches the whole layer on every rank: the worst row differs by {error:.1%}.")


if __name__ == "__main__":
    main()
