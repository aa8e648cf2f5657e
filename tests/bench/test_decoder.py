"""The whole-model benchmark, on a tiny model on the CPU."""

import functools

import pytest
import torch

from cutlass_ops.bench.contest import worst_row_error
from cutlass_ops.bench.decoder import MODELS, Decoder, Setup

TINY = dict(num_hidden_layers=2, hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2)
SETUP = Setup(MODELS["llama"] | TINY, "bf16", batch=2, capacity=128, device="cpu")


@pytest.mark.parametrize("variant, kv_heads", [("stock", 4), ("stock_gqa", 2)])
def test_a_variant_matches_float32_at_any_length_with_one_graph(variant, kv_heads, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compile_with_spy = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_with_spy(function))
    decoder, exact = Decoder(SETUP, variant), Decoder(SETUP, "float32")
    for filled in (64, 128):
        decoder.time_steps(filled)  # It overwrites part of the cache.
        assert worst_row_error(decoder.logits(filled), exact.logits(filled)) < 2**-5
    assert worst_row_error(decoder.logits(64), exact.logits(128)) > 2**-2

    (graph,) = graphs
    sdpa = graph.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    assert [node.args[1].meta["example_value"].shape[1] for node in sdpa] == [kv_heads] * 2
