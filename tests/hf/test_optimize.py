"""`optimize`, `compile_prefill` and `compile_decode`, against stock's `generate()`."""

import copy
import io
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import cutlass_ops
from cutlass_ops.hf.generation import cache, graphs, loop, rehearsal
from cutlass_ops.hf.generation.library import Library
from cutlass_ops.kernels.gemm.cute.spec import Problem
from cutlass_ops.kernels.runtime import overlap
from cutlass_ops.kernels.sm90.gemm.heuristics import choose_grouped
from cutlass_ops.lowering import capturable
from tests.hf import checkpoints
from tests.hf.generating import (
    LOGITS,
    WINDOW,
    assert_same,
    cache_of,
    error_against,
    given_cache,
    inputs,
    optimized_pair,
    slow_passes,
    stock_model,
)
from tests.hf.helpers import row_error
from tests.lowering.helpers import tiny_model, without_codegen, worst_row_error


def test_one_compile_serves_every_depth_length_and_batch(device, traced, caplog, monkeypatch):
    monkeypatch.setattr(cache, "GROWTH", 8)
    monkeypatch.setattr("cutlass_ops.hf.generation.passes.GROWTH", 8)
    model, stock = optimized_pair("llama", device, num_hidden_layers=3)
    assert not traced
    assert_same(model, stock, inputs(device, 1, (0,)))
    assert len(traced) == 5  # a layer for the prompt and two for the step, the step's embedding, and the head

    assert_same(model, stock, inputs(device, 30, (0, 29, 7)), max_new_tokens=24)  # The cache grows twice.
    assert_same(model, stock, inputs(device, 270, (0, 100)))  # too long to replay
    assert_same(model, stock, inputs(device), cache_implementation="static")
    assert_same(model, stock, inputs(device, 40, (0, 20)), prefill_chunk_size=16)
    with torch.inference_mode():
        assert_same(model, stock, inputs(device, 5, (0,) * 5))
    assert_same(model, stock, {"input_ids": inputs(device)["input_ids"]}, max_new_tokens=1)
    assert len(traced) == 5 and not slow_passes(caplog)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_half_precision_is_as_close_to_float32_as_stock(device, traced, caplog, kind):
    model, stock = optimized_pair(kind, device, torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    # Each chooses its own tokens, and from one short answer to the next stock's own error varies more than twofold.
    for length, padding in ((2, (0,)), (19, (0, 18, 4))):
        prompts = [inputs(device, length + more, padding) for more in range(4 if device == "cuda" else 2)]
        ours, theirs = (max(error_against(exact, each, given, WINDOW) for given in prompts) for each in (model, stock))
        assert ours < 1.5 * theirs
    assert not slow_passes(caplog)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "lfm2"])
def test_a_returned_cache_ends_with_its_tokens_and_serves_the_next_turn(device, traced, caplog, kind):
    model, stock = optimized_pair(kind, device)
    given = inputs(device, 6, (0, 2))
    unended = assert_same(model, stock, given, max_new_tokens=2 * WINDOW)
    options = {"max_new_tokens": 2 * WINDOW, "eos_token_id": unended[:, 11].tolist(), "return_dict_in_generate": True}
    turns = [each.generate(**given, **options) for each in (model, stock)]
    assert torch.equal(turns[0].sequences, turns[1].sequences) and turns[0].sequences.shape[1] <= 12
    model.generate(**inputs(device, 9), max_new_tokens=3)  # must not overwrite it

    for added in (10, 0):
        tokens = torch.cat([turns[0].sequences, inputs(device, 10)["input_ids"][:, :added]], 1)
        mask = torch.nn.functional.pad(given["attention_mask"], (0, tokens.shape[1] - 6), value=1)
        turns = [
            each.generate(tokens, attention_mask=mask, max_new_tokens=3, **given_cache(turn), **LOGITS)
            for each, turn in zip((model, stock), turns, strict=True)
        ]
        assert row_error(torch.stack(turns[0].logits), torch.stack(turns[1].logits)) < 1e-4
        lengths = [
            [int(layer.get_seq_length()) for layer in cache_of(x).layers if hasattr(layer, "get_seq_length")]
            for x in turns
        ]
        assert lengths[0] == lengths[1]
    assert not slow_passes(caplog)


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def test_what_generate_takes_gives_stocks_result(device, traced, caplog, monkeypatch):
    model, stock = optimized_pair("llama", device)
    given, single = inputs(device), inputs(device, 12, (0,))
    tokens = assert_same(model, stock, given)
    first = tokens[:, 12].tolist()

    on_gpu = [
        {"eos_token_id": tokens[:, 13].tolist(), "pad_token_id": 5},
        {"eos_token_id": first, "min_new_tokens": 3},
        {"repetition_penalty": 3.0, "suppress_tokens": first},
    ]
    for options in on_gpu:
        caplog.clear()
        assert_same(model, stock, given, **options)
        assert not caplog.messages
    for is_known in (True, False):
        streamers = Collector(), Collector()
        monkeypatch.setattr(loop, "_STREAMERS", (type(None), Collector) if is_known else (type(None),))
        for each, streamer in zip((model, stock), streamers, strict=True):
            each.generate(**single, max_new_tokens=6, eos_token_id=int(tokens[0, 14]), streamer=streamer)
        assert streamers[0].seen == streamers[1].seen

    right_padded = given | {"attention_mask": given["attention_mask"].flip(1)}
    slower = {
        "NoRepeatNGram": given | {"no_repeat_ngram_size": 1},
        "criterion <lambda>": given | {"stopping_criteria": [lambda ids, _: ids[:, -1] == tokens[0, 14]]},
        "not all on the left": right_padded,
        "beam search": given | {"num_beams": 2},
        "assisted decoding": single | {"prompt_lookup_num_tokens": 2},
        "no cache": given | {"use_cache": False},
        "TypicalLogitsWarper": given | {"do_sample": True, "typical_p": 0.8, "num_return_sequences": 2},
    }
    for reason, options in slower.items():
        caplog.clear()
        results = []
        for each in (stock, model, model):
            torch.manual_seed(1)
            results.append(each.generate(**options, max_new_tokens=5))
        assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2]), reason
        warnings = [text for text in caplog.messages if "slower path" in text]
        assert 1 <= sum(reason in text for text in warnings) == len(set(warnings)), warnings

    states = model.generate(**given, max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True)
    assert len(states.hidden_states[1]) == 3
    caplog.clear()
    assert_same(model, stock, given)  # transformers has left its hooks on the layers.
    assert not slow_passes(caplog) and len(traced) == 5

    def drawn(seed):
        torch.manual_seed(seed)
        return model.generate(**given, max_new_tokens=12, do_sample=True, top_p=0.9, temperature=2.0).tolist()

    assert drawn(1) == drawn(1) != drawn(2)
    with pytest.raises(RuntimeError, match="every token is suppressed"):
        model.generate(**given, max_new_tokens=3, do_sample=True, suppress_tokens=list(range(64)))
    assert_same(model, stock, given)  # The error left it usable.

    both = threading.Barrier(2, timeout=60)

    def in_step(ids, scores):
        both.wait()
        return scores

    def beside(length):
        return model.generate(**inputs(device, length), max_new_tokens=6, logits_processor=[in_step])

    with ThreadPoolExecutor(2) as threads:
        for length, got in zip((7, 12), threads.map(beside, (7, 12)), strict=True):
            assert torch.equal(got, stock.generate(**inputs(device, length), max_new_tokens=6))


def test_a_hybrids_prompt_compiles_once_for_every_length_padding_and_chunk(device, traced, caplog):
    model, stock = optimized_pair("qwen3_5_text", device, linear_num_value_heads=4)
    assert_same(model, stock, inputs(device, 2, (0,)))
    compiled = len(traced)
    assert_same(model, stock, inputs(device, 70, (0, 68, 9)), max_new_tokens=2)
    assert_same(model, stock, inputs(device, 40, (0, 30)), max_new_tokens=2, prefill_chunk_size=16)
    assert len(traced) == compiled and not slow_passes(caplog)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "original_max_position_embeddings": 20}
        | {"short_factor": [1.5] * 32, "long_factor": [4.0] * 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_changing_rope_is_compiled_up_to_its_original_length(device, traced, caplog, rope):
    model, stock = optimized_pair(
        "llama", device, rope_parameters=rope | {"rope_theta": 1e4}, max_position_embeddings=20
    )
    assert_same(model, stock, inputs(device), max_new_tokens=9)
    assert traced and not slow_passes(caplog)
    for length, new_tokens in ((12, 12), (5, 3), (23, 3), (12, 12)):
        for options in (LOGITS, {"return_dict_in_generate": True}):
            got, want = (
                x.generate(**inputs(device, length), max_new_tokens=new_tokens, **options) for x in (model, stock)
            )
            assert torch.equal(got.sequences, want.sequences)
            assert not got.logits or row_error(torch.stack(got.logits), torch.stack(want.logits)) < 1e-4
    assert all("past the original length" in text for text in slow_passes(caplog))


def test_layers_that_share_a_cache_have_a_compiled_step(device, traced, caplog):
    model, stock = optimized_pair("gemma4_text", device)
    assert_same(model, stock, inputs(device, 6, (0, 2)), max_new_tokens=WINDOW)  # The ring wraps.
    assert slow_passes(caplog) == ["the prompt's pass takes a slower path: its layers share their keys and values"]


def test_the_summary_says_what_is_off_and_why(device, traced):
    mamba = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
    model, stock = optimized_pair("jamba", device, **mamba)
    summary = cutlass_ops.optimize(model)
    assert set(summary.on) == {"attention", "the decode step", "the token loop", "continuous batching"}
    assert "off  the prompt's pass: its recurrent layers are neither convolutions nor gated" in str(summary)
    assert_same(model, stock, inputs(device), max_new_tokens=3)
    traced.clear()

    config = transformers.BartConfig(vocab_size=64, d_model=16, encoder_layers=1, decoder_layers=1)
    bart = transformers.BartForConditionalGeneration(config).to(device).eval()
    want = bart.generate(**inputs(device), max_new_tokens=3)
    assert cutlass_ops.optimize(bart).off["the decode step"] == "it has an encoder"
    assert torch.equal(bart.generate(**inputs(device), max_new_tokens=3), want) and not traced


@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "reset_kernels"), reason="needs transformers 5.27")
@pytest.mark.parametrize("kind", ["llama", "jamba"])
def test_kernels_from_the_hub_give_way_unless_a_scan_needs_them(monkeypatch, kind):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    mamba = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
    model, restored = stock_model(kind, "cpu", **(mamba if kind == "jamba" else {})), []
    model.set_use_kernels(True)
    norm = model.model.layers[0].input_layernorm
    norm.forward = lambda x: type(norm).forward(norm, x)  # as the hub's kernel is put in on a GPU
    use = model.set_use_kernels
    monkeypatch.setattr(type(model), "set_use_kernels", lambda _, value: restored.append(value) or use(value))

    summary = cutlass_ops.optimize(model)

    assert "forward" not in vars(norm) and "the decode step" in summary.on
    assert restored == [True] * (kind == "jamba") and model.use_kernels == (kind == "jamba")


@pytest.mark.parametrize(("experts", "chosen"), [(8, 2), (32, 4), (64, 6), (128, 8), (256, 8)])
def test_a_rehearsal_meets_the_config_of_any_long_prompt(experts, chosen):
    def config(tokens):
        return choose_grouped(Problem(tokens * chosen // experts, 2880, 5760, False, experts))

    rehearsed = {config(sizes["queries"]) for sizes in rehearsal._sizes(False, False, [torch.empty(experts, 2, 2)])}
    assert {config(tokens) for tokens in (5000, 15000, 100_000)} <= rehearsed


def test_a_rehearsal_runs_every_kind_of_layer_and_compiles_nothing_more(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    for name, sizes in {"_PROMPTS": (64, 32), "_BATCHES": (1, 2), "_SLOTS": (16,)}.items():
        monkeypatch.setattr(rehearsal, name, sizes)
    runs = Counter()
    monkeypatch.setattr(capturable, "backend", lambda graph, _: lambda *x: runs.update([graph]) or graph(*x))

    def finish(library, program):
        return [rehearsal.finish(program, piece, library.refresh()[0], len) for piece in program.pieces()]

    monkeypatch.setattr(Library, "_finish", finish)
    model, stock = optimized_pair("gemma3_text")
    assert_same(model, stock, inputs("cpu"), max_new_tokens=1)
    assert len(runs) == 8  # two kinds of layer in three forms each, and the head with and without a norm's edge


def test_a_steps_layers_lose_nothing_at_their_edges(monkeypatch):
    """No layer waits for the one before, or repeats what all share. Each has its first norm and its last sum."""
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    ran = []

    def backend(graph, _):
        return lambda *inputs: ran.append((graph, overlap.resolve("fence"))) or graph(*inputs)

    monkeypatch.setattr(capturable, "backend", backend)
    model, _ = optimized_pair("llama", "cpu", torch.bfloat16)
    model.generate(**inputs("cpu"), max_new_tokens=2)
    graphs, overlaps = zip(*ran[-4:], strict=True)
    assert [each.name for each in overlaps] == ["FENCE", "STREAM", "STREAM", "FENCE"] and graphs[1] is graphs[2]
    entry, layer = (Counter(str(node.target) for node in graph.graph.nodes) for graph in graphs[:2])
    assert (entry["aten.cos.default"], layer["aten.cos.default"]) == (1, 0)
    assert (layer["aten.rsqrt.default"], layer["cutlass_ops.decode_attention.default"]) == (2, 1)
    assert graphs[1].graph.output_node().all_input_nodes[0].target is torch.ops.aten.add.Tensor


def test_a_norm_after_a_layer_goes_into_the_next_matmul(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    model = tiny_model("Gemma3Text", 2, head_dim=64)
    prompt = torch.randint(1, 128, (1, 5))
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    cutlass_ops.hf.compile_decode(model)
    with cutlass_ops.record() as report, without_codegen():
        ours = model.generate(prompt, **options)
    assert worst_row_error(ours.logits[1], expected.logits[1]) < 0.03
    # In each of two traces: the first layer's one and the second's two.
    assert sum("post-norm" in call.folded for call in report.rewrites) == 2 * 3


def test_it_leaves_a_cpu_alone_and_refuses_other_modules():
    model = stock_model()
    before = dict(vars(model))
    assert "nothing was changed" in str(cutlass_ops.optimize(model))
    assert vars(model) == before and model.config._attn_implementation == "sdpa"
    with pytest.raises(TypeError, match=r'of type Linear.*backend="cutlass_ops"'):
        cutlass_ops.optimize(model.lm_head)
    with pytest.raises(TypeError, match="model is of type str"):
        cutlass_ops.hf.compile_prefill("gpt2")


def test_each_part_works_alone(device, traced, caplog):
    stock = stock_model("llama", device)
    prefilling, decoding = copy.deepcopy(stock), copy.deepcopy(stock)
    assert cutlass_ops.hf.compile_prefill(prefilling) == ["model.layers.0", "model.layers.1"]
    assert_same(prefilling, stock, inputs(device))
    assert len(traced) == 2

    cutlass_ops.hf.compile_decode(decoding)
    config = transformers.CompileConfig(backend="eager", mode=None)
    assert_same(decoding, stock, inputs(device), compile_config=config)
    assert len(traced) == 2
    assert_same(decoding, stock, inputs(device), cache_implementation="static")
    assert len(traced) == 6 and not slow_passes(caplog)


def test_a_quantized_model_is_compiled(device, traced, caplog, tmp_path):
    model, exact = (each.to(device) for each in checkpoints.torchao(tmp_path))
    assert cutlass_ops.optimize(model).on["quantized layers"] == "14 run on our ops"
    assert error_against(exact, model, inputs(device)) < 2**-3  # Its inputs are rounded to FP8.
    assert len(traced) == 5 and not slow_passes(caplog)


def test_a_copy_or_a_pickle_runs_its_own_weights(device, traced):
    model, _ = optimized_pair("llama", device)
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        other.lm_head.weight.data.zero_()
        assert not other.generate(**inputs(device), max_new_tokens=1, disable_compile=True, **LOGITS).logits[0].any()


def test_a_pretrained_model_through_inductor(monkeypatch, caplog, tmp_path):
    """Its first layers alone would be noise, so this is the whole model, whose depth costs no compile time."""
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        exact = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {name}")
    stock, model = (transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for _ in range(2))
    given = dict(
        tokenizer(["The capital of France is", "1, 2,"], return_tensors="pt", padding=True, padding_side="left")
    )
    cutlass_ops.optimize(model)
    with cutlass_ops.record() as report:
        assert error_against(exact, model, given, 4) < 1.5 * error_against(exact, stock, given, 4)
    operations = [call.op for call in report.rewrites]
    assert (operations.count("attention"), operations.count("fused_decode_attention")) == (1, 2)
    assert not slow_passes(caplog)
    answer = model.generate(**given, max_new_tokens=8, stop_strings=["Paris"], tokenizer=tokenizer)
    assert tokenizer.decode(answer[0], skip_special_tokens=True) == "The capital of France is Paris"


@pytest.mark.gpu
def test_memory_is_flat_and_graphs_are_bounded_over_mixed_requests(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 8)
    model, _ = optimized_pair("gemma3_text", cuda, torch.bfloat16)
    held = []
    for request in range(240):
        given = inputs(cuda, (5, 40, 300, 700)[request % 4] + request % 7, (0, 2, 1)[: 1 + request % 3])
        with torch.cuda.stream(torch.cuda.Stream() if request == 5 else None):
            model.generate(**given, max_new_tokens=4, do_sample=request % 5 == 0)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    for column in zip(*held, strict=True):
        assert max(column[168:]) <= max(column[:168])
