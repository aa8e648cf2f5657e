"""A model that is written by hand, with no transformers, decodes in five launches a layer. Nothing is downloaded.

The model is in cutlass_ops/bench/plain_decoder.py.
"""

import copy
import os
import sys

import torch

import cutlass_ops
from cutlass_ops.bench.plain_decoder import Decoder, Sizes

SIZES = Sizes(layers=2, width=256, mlp=512, heads=4, kv_heads=2, vocabulary=512, slots=64)
PROMPT, STEPS = 20, 8


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("There is no GPU, so the ops run their PyTorch references.")
        os.environ["CUTLASS_OPS_ROUTE"] = "always"
    torch.manual_seed(0)
    model = Decoder(SIZES).to(device, torch.bfloat16)
    positions = torch.arange(PROMPT + STEPS, device=device)
    logits = model(torch.randint(SIZES.vocabulary, (1, PROMPT), device=device), positions[:PROMPT])
    eager = copy.deepcopy(model)

    step = torch.compile(model, backend="cutlass_ops", fullgraph=True)
    with cutlass_ops.record() as report:
        for position in positions[PROMPT:]:
            inputs = logits.argmax(-1, keepdim=True), position[None].clone()
            logits, expected = step(*inputs), eager(*inputs)
            if (logits - expected).norm() > 0.03 * expected.norm():
                sys.exit(f"The logits at position {int(position)} differ from eager's.")
    print(report)
    print(f"{STEPS} steps match eager.")


if __name__ == "__main__":
    main()
