"""What a user can do about a call that is left to stock, by the words of its reason."""

import re

_NOTHING = "nothing, unless the model can avoid what the reason names"
# The first that is found in the reason holds.
ADVICE = {
    r"CUTLASS_OPS_\w+ (is|names)": "unset that variable",
    r"not on an NVIDIA GPU": 'move the model to the GPU, or give target="sm90" to see what an H100 would do',
    r"doctor --verify": "run that command once on this card",
    r"has no \w* ?kernel for|too old": "nothing on this card; docs/models.md lists what each card has",
    r"cpp_wrapper": "compile without it, or call our ops by hand (docs/deploy.md)",
    r"emulate_precision_casts|fallback_random": "turn that option of Inductor off",
    r"depends on the data": 'give it fixed sizes; for experts in transformers, experts_implementation="grouped_mm"',
    r"gradient is needed": "for inference, compile and call it under torch.no_grad()",
    r"dropout is on": "for inference, call model.eval()",
    r"backward has no kernel": "nothing for training; for inference, compile and call it under torch.no_grad()",
    r"float(32|64), not bf16": "cast the model to bfloat16 or float16, or use autocast, if that precision is enough",
    r"packed for a kernel|widened from integers|computes the weight": (
        "for a quantized weight, use cutlass_ops.pack_weight (docs/packed-weights.md)"
    ),
    r"batched matmul is taken only": "if the batch is of experts, sort the rows by expert and call torch._grouped_mm",
    r"spelled out|follows a softmax": 'use F.scaled_dot_product_attention; in transformers, attn_implementation="sdpa"',
    r"math backend": "allow SDPA a fused backend: four dimensions, 16 bits, and a head size that is a multiple of 8",
    r"looks like": "turn that library's kernel off, so that the model runs PyTorch's own ops",
    r"start on \d+ bytes|contiguous": "store the operand contiguously, with its rows padded to a multiple of 32 bytes",
    r"faster|as fast|costs more|so few queries": "nothing: stock is the better choice at this size",
}


def advice_for(reason: str) -> str:
    return next((advice for words, advice in ADVICE.items() if re.search(words, reason)), _NOTHING)
