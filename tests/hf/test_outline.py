"""The layers that a config alone gives are those that loading the checkpoint gives."""

import json

import pytest
import torch
import transformers

from cutlass_ops.hf import from_pretrained
from cutlass_ops.hf.loading import outline, readers
from cutlass_ops.hf.loading.blank import blank, fill_with_blanks
from cutlass_ops.hf.quantizing import CHOICES, quantize_weights
from tests.hf import checkpoints
from tests.hf.packed_checkpoints import PACKED, edit_config

LEFT_OUT = {
    "awq": {"modules_to_not_convert": ["k_proj", "model.layers.1.mlp.down_proj"]},
    "compressed int8 experts": {"ignore": ["re:.*self_attn"]},
}
WRITERS = PACKED | {name: x for name, x in checkpoints.FORMATS.items() if "torchao" not in name and "optim" not in name}


def blank_model(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fill_with_blanks(model)
    return model


def layout(model):
    """Each route, and each tensor's sizes. A config does not say which float its scales are."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    routes = {name: vars(layer).get("cutlass_ops") for name, layer in model.named_modules()}
    sizes = {name: (x.numel(), x.squeeze().shape, "scale" in name or x.dtype, x.device) for name, x in tensors}
    return routes, sizes


@pytest.mark.parametrize("name", WRITERS)
def test_checkpoint(tmp_path, name):
    WRITERS[name](tmp_path)
    source = json.loads((tmp_path / "config.json").read_text())["quantization_config"] | LEFT_OUT.get(name, {})
    loaded = from_pretrained(tmp_path, device_map="cpu", dtype=torch.bfloat16)
    edit_config(tmp_path, quantization_config=None)

    outline.outline_checkpoint(model := blank_model(transformers.AutoConfig.from_pretrained(tmp_path)), source)

    assert layout(model) == layout(loaded)


@pytest.mark.parametrize("weights", CHOICES)
def test_quantizing(weights):
    quantize_weights(real := checkpoints.dense_model("qwen3_moe"), weights)

    outline.outline_quantizing(model := blank_model(real.config), weights)

    assert layout(model) == layout(real)


def test_every_format_that_is_read_has_an_outline():
    assert outline._OUTLINERS.keys() == readers._READERS.keys()


def test_a_blank_may_be_larger_than_the_memory():
    tensor = blank(torch.empty(2**20, 2**19, dtype=torch.bfloat16, device="meta").T)

    assert (tensor.nbytes, tensor.stride(), tensor[-1, -1].item()) == (2**40, (1, 2**19), 0)
