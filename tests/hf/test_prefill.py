"""`compile_prefill`, against the model as it was."""

import pytest
import torch
import transformers

from cutlass_ops.hf import compile_prefill, prefill, prepare
from tests.hf import checkpoints
from tests.hf.helpers import LAYERS, PROMPT, generate, model_pair, prompt, row_error

TOLERANCE = 2**-5  # two layers in bf16


@pytest.fixture(autouse=True)
def short_prompts_count(monkeypatch):
    monkeypatch.setattr(prefill, "MIN_TOKENS", PROMPT)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def runs():
    """For each run of a compiled graph, the graph's number. Nothing is compiled past Dynamo."""
    runs, graphs = [], []

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return lambda *inputs: runs.append(graphs.index(graph)) or graph(*inputs)

    with torch.compiler.set_stance(force_backend=backend):
        yield runs


def test_every_layer_shares_three_graphs_and_only_the_prompt_runs_them(runs):
    model, stock = model_pair("llama")
    changed = compile_prefill(model)
    assert len(changed) == 4 * LAYERS + 1
    assert compile_prefill(model) == changed
    assert row_error(*generate(model, stock, prompt(5), 3)) < TOLERANCE
    norm, rotary, mlp = range(3)
    assert runs == [norm, rotary, norm, mlp] * LAYERS + [norm]  # `stock` shares the rotary function, and ran none.

    runs.clear()
    model(**prompt(0)).logits.sum().backward()
    assert not runs


def test_prepared_layers_share_their_graphs_too(tmp_path, runs):
    model, _ = checkpoints.torchao(tmp_path)
    prepare(model)
    compile_prefill(model)
    with torch.no_grad():
        model(**prompt(0))
    assert runs == [0, 1, 0, 2] * LAYERS + [0]


def test_the_decode_step_is_still_one_graph(runs):
    model, stock = model_pair("qwen3")
    compile_prefill(model)
    config = transformers.CompileConfig(fullgraph=True, mode=None)
    config._compile_all_devices = True
    logits = generate(model, stock, prompt(5), 4, cache_implementation="static", compile_config=config)
    assert row_error(*logits) < TOLERANCE
    assert runs[-3:] == [max(runs)] * 3 and runs.count(max(runs)) == 3


def test_experts_and_wrapped_layers_are_left():
    hooks = pytest.importorskip("accelerate.hooks")
    model, _ = model_pair("gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    hooks.add_hook_to_module(model.model.norm, hooks.ModelHook())
    kinds = {name.split(".")[-1] for name in compile_prefill(model)}
    assert kinds == {"self_attn", "input_layernorm", "post_attention_layernorm"}
    with pytest.raises(TypeError, match="model is of type str"):
        compile_prefill("gpt2")


def test_compressed_tensors_can_still_decompress_the_model(tmp_path, runs):
    model, stock = checkpoints.compressed_tensors(tmp_path, preset="W8A8")
    compile_prefill(model)
    assert row_error(*generate(model, stock, prompt(0), 2)) < 2**-4  # Its inputs are rounded to 8 bits.


@pytest.mark.gpu
def test_on_the_gpu_it_matches_the_model(cuda):
    model, stock = model_pair("llama")
    model.to(cuda).set_attn_implementation("cutlass_ops")
    compile_prefill(model)
    logits = generate(model, stock, prompt(0), 3, cache_implementation="static", disable_compile=True)
    assert row_error(*logits) < TOLERANCE
