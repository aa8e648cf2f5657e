"""Answers several prompts at once, with transformers' continuous batching on our attention.

The model is downloaded from huggingface.co, unless --model names a folder. To serve it over HTTP instead:

    cutlass-ops serve HuggingFaceTB/SmolLM2-135M-Instruct --continuous-batching
"""

import argparse
import os
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig

import cutlass_ops

PROMPTS = ["Why is the sky blue?", "Name three rivers.", "Explain what a paged KV cache is, and why a server has one."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate for each prompt")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    batching = ContinuousBatchingConfig()  # The cache takes most of the GPU's free memory.
    if device == "cpu":
        print("No GPU: the ops run their PyTorch references on the CPU, which is slower than stock.")
        os.environ.setdefault("CUTLASS_OPS_ROUTE", "always")
        batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
    print(cutlass_ops.optimize(model))

    texts = args.prompts
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, add_special_tokens=not tokenizer.chat_template)["input_ids"]
    model.generation_config.update(max_new_tokens=args.tokens, do_sample=False)

    start = time.perf_counter()
    results = model.generate_batch(inputs, continuous_batching_config=batching, progress_bar=False).values()
    seconds = time.perf_counter() - start
    for prompt, result in zip(args.prompts, results, strict=True):
        if result.error:
            raise SystemExit(f"{prompt!r} failed: {result.error}")
        print(f"\n> {prompt}\n{tokenizer.decode(result.generated_tokens, skip_special_tokens=True)}")
    tokens = sum(len(result.generated_tokens) for result in results)
    print(f"\n{tokens} tokens in {seconds:.2f} s, the start included.")


if __name__ == "__main__":
    main()
