import copy
from collections import Counter

import torch
import transformers

import cutlass_ops

LAYERS = 2
PROMPT = 20  # more queries than decode_attention takes


def small_config(kind, **changes):
    sizes = {
        "num_hidden_layers": LAYERS, "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 64, "bos_token_id": None, "eos_token_id": None,
        "pad_token_id": None,
    }  # fmt: skip
    return transformers.AutoConfig.for_model(kind, **sizes | changes)


def model_pair(kind, **changes):
    """A model in bf16, and a copy in float32."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(kind, **changes), dtype=torch.bfloat16).eval()
    return model, copy.deepcopy(model).float()


def prompt(padding):
    """Two sequences, the second padded on the left."""
    tokens = torch.randint(64, (2, PROMPT), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[1, :padding] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def generate(model, stock, inputs, steps, **options):
    """The logits of each step, and those of `stock`, on the CPU and with no cache, for the same tokens."""
    result = model.generate(
        **{name: x.to(model.device) for name, x in inputs.items()},
        max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        expected = stock(result.sequences.cpu(), attention_mask=mask, position_ids=positions).logits
    return torch.stack(result.logits, 1), expected[:, PROMPT - 1 : -1]


def row_error(actual, expected):
    """The relative error of the worst row."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def count_calls(monkeypatch, *names):
    calls = Counter()

    def counted(name, op):
        def call(*args, **kwargs):
            calls[name] += 1
            return op(*args, **kwargs)

        return call

    for name in names:
        monkeypatch.setattr(cutlass_ops, name, counted(name, getattr(cutlass_ops, name)))
    return calls
