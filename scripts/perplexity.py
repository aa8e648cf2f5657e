"""Prints a model's perplexity unquantized and with each choice of `weights`, on Python's own reference manual.

Usage: python scripts/perplexity.py [MODEL] [WINDOWS]
"""

import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

import cutlass_ops

WINDOW = 512


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", windows: str = "4") -> None:
    text = " ".join(" ".join(topics.values()).split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    rows = rows[:: max(len(rows) // int(windows), 1)][: int(windows)]
    for weights in (None, "fp8", "int8", "int4"):
        model = cutlass_ops.hf.from_pretrained(name, weights=weights, dtype="bfloat16" if weights else "float32")
        head, losses = model.get_output_embeddings().weight.float(), []
        for part in rows.to(model.device).split(4):
            logits = model.get_decoder()(part).last_hidden_state[:, :-1].float() @ head.T
            losses.append(F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten(), reduction="none"))
        print(f"{weights or 'none'}: {torch.cat(losses).mean().exp():.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
