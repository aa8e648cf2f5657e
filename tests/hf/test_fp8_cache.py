"""`kv_cache="fp8"`, against the model in fp32 with its keys and values rounded to e4m3."""

import copy
import json

import pytest
import torch
from transformers import DynamicCache

import cutlass_ops
from cutlass_ops.hf.generation.tracing import cache_keyword
from tests.hf import packed_checkpoints as packed
from tests.hf.generating import LOGITS, cache_of, given_cache, inputs, slow_passes, stock_model
from tests.hf.helpers import row_error

E4M3 = torch.float8_e4m3fn
# bf16 moves some keys across a rounding of e4m3. Against a cache in 16 bits, the error is several times this.
TOLERANCE = 2**-4


def rounded(x):
    return x.clamp(-448, 448).to(E4M3).to(x.dtype)


class RoundingCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(rounded(keys), rounded(values), *args, **kwargs)


@torch.no_grad()
def error_of(result, exact, mask):
    mask = torch.nn.functional.pad(mask, (0, result.sequences.shape[1] - mask.shape[1]), value=1)
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), RoundingCache(config=exact.config)
    logits = exact(
        result.sequences, attention_mask=mask, position_ids=positions, **{cache_keyword(exact): cache}
    ).logits
    return row_error(torch.stack(result.logits, 1), logits[:, -len(result.logits) - 1 : -1])


def test_generate_writes_and_reads_e4m3(device, traced, caplog):
    """One layer has a ring, which the prompt overruns, and the other holds every token."""
    model, given = stock_model("gemma3_text", device, torch.bfloat16), inputs(device)
    model.model.layers[0].self_attn.v_proj.weight.data[0] *= 2000  # These saturate.
    model.model.layers[0].self_attn.o_proj.weight.data /= 50
    exact = copy.deepcopy(model).float()
    assert "the FP8 cache" in cutlass_ops.optimize(model, kv_cache="fp8").on

    first = model.generate(**given, max_new_tokens=4, do_sample=False, **LOGITS)
    values = cache_of(first).layers[0].values
    assert values.dtype == torch.bfloat16 and values.abs().max() == 448 and torch.equal(values, rounded(values))
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 7), value=1)
    longer = torch.cat([first.sequences, given["input_ids"][:, -3:]], 1)
    second = model.generate(
        longer, attention_mask=mask, max_new_tokens=3, do_sample=False, **LOGITS, **given_cache(first)
    )

    assert max(error_of(first, exact, given["attention_mask"]), error_of(second, exact, mask)) < TOLERANCE
    assert not slow_passes(caplog)


def test_the_choice_is_kept_copied_and_undone(untraced):
    model = stock_model(dtype=torch.bfloat16, num_hidden_layers=1)
    cutlass_ops.optimize(model, kv_cache="fp8")
    assert "the FP8 cache" in cutlass_ops.optimize(copy.deepcopy(model)).on
    assert "the FP8 cache" not in str(cutlass_ops.optimize(model, kv_cache="unquantized"))
    assert "float32" in cutlass_ops.optimize(model.float(), kv_cache="fp8").off["the FP8 cache"]
    with pytest.raises(ValueError, match="kv_cache is 'int4'"):
        cutlass_ops.optimize(model, kv_cache="int4")


@pytest.mark.parametrize(("scale", "dtype"), [(0.02, E4M3), (3.0, None)])
def test_a_checkpoints_scheme_is_followed_if_its_range_fits(tmp_path, untraced, caplog, scale, dtype):
    packed.compressed(tmp_path, num_hidden_layers=1)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    packed.edit_config(tmp_path, quantization_config=settings | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}})
    scales = {f"model.layers.0.self_attn.{side}_scale": torch.tensor([scale]) for side in "kv"}
    packed.edit_tensors(tmp_path, lambda tensors: tensors.update(scales))

    model, info = cutlass_ops.hf.from_pretrained(tmp_path, device_map="cpu", output_loading_info=True)

    assert model.generate.cache_dtype == dtype and not info["unexpected_keys"]
    assert any("_scale" in message for message in caplog.messages) == (dtype is None)
