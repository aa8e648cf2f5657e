"""Generates text with a pretrained transformers model, and shows what in its layers was routed to our kernels.

The model is downloaded from huggingface.co, unless --model names a folder.
"""

import argparse
import os
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutlass_ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--fp8", action="store_true", help="quantize the layers with torchao; needs a GPU")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.fp8 and device == "cpu":
        parser.error("--fp8 needs a GPU")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    if args.fp8:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        quantize_(model.get_decoder(), Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    if device == "cpu":
        print("No GPU: the ops run their PyTorch references on the CPU, which is slower than stock.")
        os.environ.setdefault("CUTLASS_OPS_ROUTE", "always")
    print(cutlass_ops.optimize(model))

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        prompt = tokenizer(args.prompt, return_tensors="pt")
    options = dict(**prompt.to(device), max_new_tokens=args.tokens, do_sample=False)

    print("\nThe first call compiles...\n", flush=True)
    with cutlass_ops.record() as report:
        model.generate(**options)
    print(report)

    start = time.perf_counter()
    answer = model.generate(**options)[0, prompt["input_ids"].shape[1] :].tolist()
    seconds = time.perf_counter() - start
    print(f"\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(f"{len(answer)} tokens in {seconds:.2f} s, the prompt included.")


if __name__ == "__main__":
    main()
