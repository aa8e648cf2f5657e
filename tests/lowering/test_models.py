"""Unmodified transformers and torchao models, against the same models uncompiled."""

import copy
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, DynamicCache, StaticCache

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    BF16_LAYER,
    FP8_LAYER,
    HEAD,
    allocations,
    decode,
    eager,
    kernel_calls,
    left_padded_prompt,
    quantize_to_fp8,
    routed,
    tiny_model,
    worst_row_error,
    wrapper_lines,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

STEPS = 5


def attention_calls(report):
    return [call for call in report.rewrites if call.op == "decode_attention"]


def decode_both_ways(model, make_cache, lengths):
    """Checks that the compiled steps are about as close to a float32 run as the uncompiled ones."""
    prompt, mask = left_padded_prompt(lengths)
    tokens = torch.randint(1, 128, (len(lengths), STEPS))
    width = prompt.shape[1] + STEPS
    precise = copy.deepcopy(model).float()
    exact, stock = (decode(each, each, make_cache(width), prompt, mask, tokens) for each in (precise, model))

    with cutlass_ops.record() as report:
        step = torch.compile(model, backend="cutlass_ops", fullgraph=True)
        ours = decode(model, step, make_cache(width), prompt, mask, tokens)

    assert not report.skipped
    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)
    return report


def test_static_cache_with_left_padding():
    model = tiny_model()

    report = decode_both_ways(model, lambda width: StaticCache(model.config, max_cache_len=width), [9, 2])

    assert report.graphs == 1
    assert routed(report) == [*BF16_LAYER, *HEAD]
    assert not [shape for shape in allocations(report) if shape.endswith("14, 64)")]


# With its bounds checks, torch 2.11 writes C++ for this mask that does not compile, with or without us.
@torch._inductor.config.patch(assert_indirect_indexing=False)
def test_dynamic_cache_grows_with_no_recompile():
    model = tiny_model()

    report = decode_both_ways(model, lambda width: DynamicCache(config=model.config), [9, 2])

    assert report.graphs == 2  # The first length, then any.
    assert routed(report) == [*BF16_LAYER, *HEAD] * 2
    assert isinstance(attention_calls(report)[1].shapes["k"][2], str)


def test_sliding_window():
    model = tiny_model("Mistral", sliding_window=4)

    report = decode_both_ways(model, lambda width: StaticCache(model.config, max_cache_len=width), [9, 2])

    assert {(call.shapes["k"], call.folded) for call in attention_calls(report)} == {
        ((2, 2, 4, 64), ("repeat_kv", "bool mask"))
    }


def test_generate_after_enable():
    model = tiny_model()
    prompt, mask = left_padded_prompt([9, 2])
    options = dict(
        attention_mask=mask, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    compile_config = CompileConfig(mode="default")
    compile_config._compile_all_devices = True

    cutlass_ops.enable()
    with cutlass_ops.record() as report:
        output = model.generate(prompt, cache_implementation="static", compile_config=compile_config, **options)

    assert routed(report) == [*BF16_LAYER, *HEAD]
    tokens = output.sequences[:, 9:-1]
    exact, stock = (
        decode(each, each, DynamicCache(), prompt, mask, tokens) for each in (copy.deepcopy(model).float(), model)
    )
    assert worst_row_error(torch.stack(output.logits[1:], 1), exact) < 1.5 * worst_row_error(stock, exact)


def explain_step(model, batch):
    cache = StaticCache(model.config, max_cache_len=200)
    with torch.no_grad():
        eager(model, torch.randint(128, (batch, 5)), past_key_values=cache)
        keys = cache.layers[0].keys.clone()
        step = dict(attention_mask=torch.ones(batch, 200).long(), position_ids=torch.full((batch, 1), 5))

        report = cutlass_ops.explain(model, torch.ones(batch, 1).long(), past_key_values=cache, **step, target="sm90")

    assert cache.get_seq_length() == 5 and torch.equal(cache.layers[0].keys, keys)
    return report


def launches(report):
    """The name of each kernel in the wrapper. Inductor's are all "triton"."""
    matches = (re.search(r"cutlass_ops[_.](\w+)(?:\.default)?\(|^(triton)\w+\.run", x) for x in wrapper_lines(report))
    return [match[1] or match[2] for match in matches if match and not match.string.startswith("assert")]


@pytest.mark.parametrize(("weights", "batch"), [("fp8", 1), ("fp8", 16), ("bf16", 1)])
def test_llama_on_an_h100(weights, batch):
    model = tiny_model(layers=2, hidden_size=512, intermediate_size=1024)
    if weights == "fp8":
        quantize_to_fp8(model.model)

    report = explain_step(model, batch)

    layer = FP8_LAYER if weights == "fp8" else BF16_LAYER
    assert not report.skipped and not report.unfused
    assert routed(report) == [*layer * 2, *HEAD]
    # One kernel of Inductor's in the last layer, for the rotary and the cache, and one at the end for the counters.
    ours = [op for op, *_ in (*layer, *HEAD)]
    assert launches(report)[-len(ours) - 2 :] == [*ours[:2], "triton", *ours[2:], "triton"]
    in_place = r"\b(b[0s]?=\[?reinterpret_tensor\(arg|k=arg\w+, v=arg|(norm_)?weight=arg)|_quantize\(x="
    assert all(re.search(in_place, call) for call in kernel_calls(report))
    assert not [shape for shape in allocations(report) if "200, 128" in shape]


def test_small_kernels_can_stay_apart(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "small_kernels")

    names = launches(explain_step(tiny_model(layers=2), batch=1))

    assert names[-2:] == ["triton"] * 2


def test_torchao_inference():
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 32)).to(BF16)
    x = torch.randn(2, 5, 64, dtype=BF16)
    with torch.no_grad():
        exact = copy.deepcopy(model).float()(x.float())
        quantize_to_fp8(model)
        with cutlass_ops.record() as report:
            ours = torch.compile(model, backend="cutlass_ops", fullgraph=True)(x)
        stock = eager(model, x)

    assert routed(report) == [("quantize",), ("scaled_mm", "bias", "gelu"), ("quantize",), ("scaled_mm", "bias")]
    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)


def test_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=BF16).eval()
    texts = ["The capital of France is Paris, and the capital of Italy is", "One, two, three, four, five,"]
    batch = AutoTokenizer.from_pretrained(name, padding_side="left")(texts, padding=True, return_tensors="pt")
    prompt, mask, tokens = batch.input_ids[:, :-STEPS], batch.attention_mask[:, :-STEPS], batch.input_ids[:, -STEPS:]

    def logits(model, step):
        cache = StaticCache(model.config, max_cache_len=batch.input_ids.shape[1])
        return decode(model, step, cache, prompt, mask, tokens)

    with cutlass_ops.record() as report:
        ours = logits(model, torch.compile(model, backend="cutlass_ops", fullgraph=True))
    stock = logits(model, model)
    exact = logits(model.float(), model)

    assert routed(report) == [*BF16_LAYER * model.config.num_hidden_layers, *HEAD]
    assert not report.skipped
    # Much of a real model's error is one shift of a whole row, which no probability sees.
    ours, stock, exact = (each.double().log_softmax(-1) for each in (ours, stock, exact))
    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)
    assert torch.equal(ours[:, -1].argmax(-1), stock[:, -1].argmax(-1))
