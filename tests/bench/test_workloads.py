"""The whole-model benchmark, on a tiny model on the CPU."""

import dataclasses
import functools

import pytest
import torch

from cutlass_ops.bench.diffusion import Denoiser
from cutlass_ops.bench.reference import worst_row_error
from cutlass_ops.bench.workloads import MODELS, Decoder, PaddedPrefiller, Prefiller, Setup, Step, Trainer

TINY = dict(num_hidden_layers=2, hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2)
SETUP = Setup(MODELS["llama"] | TINY, "bf16", batch=2, capacity=128, device="cpu")


@pytest.fixture
def graphs(monkeypatch):
    """What Dynamo traces. Nothing is compiled further."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compile_with_spy = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_with_spy(function))
    return graphs


def park_and_wake(workload):
    """As the harness does: the first step, a time without weights, and the same result afterwards."""
    before = workload.outputs(128)
    workload.park()
    assert {weight.untyped_storage().nbytes() for weight in workload._model.parameters()} == {0}
    workload.wake(128)
    assert torch.equal(workload.outputs(128), before)


@pytest.mark.parametrize("variant, kv_heads", [("stock", 4), ("stock_gqa", 2)])
def test_a_variant_matches_float32_at_any_length_with_one_graph(variant, kv_heads, graphs):
    decoder, exact = Decoder(SETUP, variant), Decoder(SETUP, "float32")
    park_and_wake(decoder)
    for filled in (64, 128):
        decoder.time(filled)  # It overwrites part of the cache.
        assert worst_row_error(decoder.outputs(filled), exact.outputs(filled)) < 2**-5
    assert worst_row_error(decoder.outputs(64), exact.outputs(128)) > 2**-2

    (graph,) = graphs
    sdpa = graph.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    assert [node.args[1].meta["example_value"].shape[1] for node in sdpa] == [kv_heads] * 2


@pytest.mark.parametrize("workload, weights, tolerance", [(Prefiller, "bf16", 2**-5), (Trainer, "fp8", 2**-2)])
def test_a_long_step_can_be_repeated_and_matches_float32(workload, weights, tolerance, graphs, monkeypatch):
    monkeypatch.setattr(workload, "steps_a_round", 1)
    setup = dataclasses.replace(SETUP, config=SETUP.config | {"num_hidden_layers": 1}, weights=weights, batch=1)
    compiled = workload(setup, "stock")
    park_and_wake(compiled)
    compiled.time(128)
    assert 0 < worst_row_error(compiled.outputs(128), workload(setup, "float32").outputs(128)) < tolerance
    (graph,) = graphs
    assert ("float8" in graph.print_readable(print_output=False)) == (weights == "fp8")


def test_a_diffusion_step_can_be_repeated_and_matches_float32(graphs):
    setup = Setup({"blocks": 2, "heads": 2, "head_size": 32}, "bf16", 1, 128, "cpu")
    compiled = Denoiser(setup, "stock")
    park_and_wake(compiled)
    compiled.time(128)
    assert 0 < worst_row_error(compiled.outputs(128), Denoiser(setup, "float32").outputs(128)) < 2**-4
    assert len(graphs) == 1


def test_one_graph_prefills_with_and_without_padding(graphs):
    compiled, exact = PaddedPrefiller(SETUP, "stock"), PaddedPrefiller(SETUP, "float32")
    for real in (20, 32):
        compiled.time(real)
        alone = exact._model(exact._tokens[:, -real:]).logits.flatten(0, 1)
        assert worst_row_error(exact.outputs(real), alone) < 1e-4
        assert worst_row_error(compiled.outputs(real), alone) < 2**-5
    assert len(graphs) == 1


def test_parking_reaches_inside_quantized_weights(graphs, monkeypatch):
    from torchao.quantization import Float8Tensor

    def quantize(self, layers):
        mlp = layers[0].mlp
        mlp.up_proj.weight = torch.nn.Parameter(Float8Tensor.from_hp(mlp.up_proj.weight), requires_grad=False)

    monkeypatch.setattr(Decoder, "_to_fp8", quantize)
    decoder = Decoder(dataclasses.replace(SETUP, weights="fp8"), "stock")
    weight = decoder._model.model.layers[0].mlp.up_proj.weight
    before = weight.dequantize()
    decoder.park()
    assert weight.qdata.untyped_storage().nbytes() == 0
    decoder.wake(128)
    assert torch.equal(weight.dequantize(), before)


def test_the_moe_model_chooses_the_same_experts_as_in_float32(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    tiny = dict(hidden_size=512, moe_intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
    setup = Setup(MODELS["qwen3_moe"] | tiny, "bf16", batch=16, capacity=64, device="cpu")
    logits, choices = {}, {"stock": [], "float32": []}
    for variant, seen in choices.items():
        decoder = Decoder(setup, variant)
        for layer in decoder._model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[1].sort().values))
        logits[variant] = decoder.outputs(48)
    assert torch.equal(torch.stack(choices["stock"]), torch.stack(choices["float32"]))
    assert [len(layer.unique()) > 64 for layer in choices["stock"]] == [True] * 4
    assert worst_row_error(logits["stock"], logits["float32"]) < 2**-5


@pytest.mark.parametrize("workload, mode", [(Decoder, "max-autotune"), (Prefiller, "max-autotune-no-cudagraphs")])
def test_a_tuned_model_is_stock_and_has_cuda_graphs_where_the_others_do(workload, mode, monkeypatch):
    seen = {}
    monkeypatch.setattr(torch, "compile", lambda function, **options: seen.update(options))
    monkeypatch.setattr(workload, "_make_model", lambda self: torch.nn.Identity())
    Step.__init__(object.__new__(workload), None, "max_autotune")
    assert seen == dict(backend="inductor", mode=mode, fullgraph=True)
