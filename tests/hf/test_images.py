"""Prompts that are more than token ids run the model's own forward on compiled layers, and then compiled steps."""

import copy

import pytest
import torch
import transformers

import cutlass_ops
from tests.hf.generating import CHANGES, LOGITS, assert_same, given_cache, inputs, optimized_pair, slow_passes
from tests.hf.helpers import row_error, small_config

IMAGE = 0  # its token
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}


def text_config(kind, **changes):
    return small_config(kind, hidden_size=128, initializer_range=0.08, **CHANGES.get(kind, {}) | changes)


def llava(is_image):
    tower = transformers.CLIPVisionConfig(**_TOWER)
    config = transformers.LlavaConfig(text_config=text_config("llama"), vision_config=tower, image_token_index=IMAGE)
    return config, {"pixel_values": torch.randn(len(is_image), 3, 8, 8)}


def gemma3(is_image):
    """An image's tokens all see each other."""
    tower, text = transformers.SiglipVisionConfig(**_TOWER), text_config("gemma3_text")
    config = transformers.Gemma3Config(
        text_config=text, vision_config=tower, image_token_index=IMAGE, mm_tokens_per_image=4
    )
    return config, {"pixel_values": torch.randn(len(is_image), 3, 8, 8), "token_type_ids": is_image.long()}


def qwen(kind, is_image, **tower):
    """Its positions have three axes, and each step is given the images' sizes."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower |= {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text_config(f"{kind}_text", rope_parameters=rope).to_dict(),
        vision_config=tower | {"patch_size": 2, "num_position_embeddings": 16},
        image_token_id=IMAGE,
    )
    grids = torch.tensor([[1, 4, 4]] * len(is_image))
    pixels = torch.randn(16 * len(is_image), 24)
    return config, {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": is_image.int()}


MODELS = {
    "llava": llava,
    "gemma3": gemma3,
    "qwen3_vl": lambda is_image: qwen("qwen3_vl", is_image, deepstack_visual_indexes=[0]),  # It adds between layers.
    "qwen3_5": lambda is_image: qwen("qwen3_5", is_image),
}


def with_images(kind, device, length, padding):
    given = inputs("cpu", length, padding)
    given["input_ids"][:, 5:9] = IMAGE
    config, more = MODELS[kind](given["input_ids"] == IMAGE)
    return config, {name: x.to(device) for name, x in (given | more).items()}


@pytest.mark.parametrize("kind", MODELS)
def test_a_prompt_with_images_is_compiled_once(device, traced, caplog, kind):
    torch.manual_seed(0)
    config, given = with_images(kind, device, 12, (0, 3))
    stock = transformers.AutoModelForImageTextToText.from_config(config).to(device).eval()
    for name, weight in stock.named_parameters():
        if "mm_input_projection" in name:  # It starts as zeros.
            weight.data.normal_(std=0.1)
    model = copy.deepcopy(stock)
    assert not cutlass_ops.optimize(model).off
    options = {"suppress_tokens": [IMAGE], "max_new_tokens": 3}
    assert_same(model, stock, given, **options)
    compiled, snapshot = len(traced), model.generate._library._snapshot
    assert_same(model, stock, with_images(kind, device, 64, (0,))[1], **options)  # as many as a head is wide
    assert len(traced) == compiled and not slow_passes(caplog) and model.generate._library._snapshot is snapshot

    given["input_ids"][:, 4] = IMAGE
    with pytest.raises((ValueError, RuntimeError), match=r"do not match|out of bounds|shape"):
        model.generate(**given, **options)


def test_embeddings_run_on_the_layers_of_text_and_continue_a_cache(device, traced, caplog):
    model, stock = optimized_pair("gemma3_text", device)
    given = inputs(device, 15)
    assert_same(model, stock, given)
    compiled, mask = len(traced), given["attention_mask"]
    embeds = stock.model.embed_tokens(given["input_ids"]).detach()
    assert_same(model, stock, {"inputs_embeds": embeds, "attention_mask": mask})

    logits = []
    for each in (model, stock):
        first = each.generate(inputs_embeds=embeds[:, :10], attention_mask=mask[:, :10], max_new_tokens=1, **LOGITS)
        options = given_cache(first) | LOGITS
        logits.append(each.generate(inputs_embeds=embeds, attention_mask=mask, max_new_tokens=3, **options).logits)
    assert row_error(torch.stack(logits[0]), torch.stack(logits[1])) < 1e-4
    assert len(traced) == compiled and not slow_passes(caplog)


def test_an_input_that_each_step_reads_keeps_the_models_own_step(device, traced, caplog):
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=64, bos_token_id=1, eos_token_id=None)
    stock = transformers.GPT2LMHeadModel(config).to(device).eval()
    model, given = copy.deepcopy(stock), inputs(device)
    cutlass_ops.optimize(model)
    assert_same(model, stock, given | {"token_type_ids": given["input_ids"] % 3})
    assert slow_passes(caplog) == ["the decode step takes a slower path: it reads token_type_ids"]
