"""`prepare`, against the dequantized model."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

import cutlass_ops
from cutlass_ops.hf import prepare
from cutlass_ops.lowering.graph_pass import route_graph
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import CAST
from tests.hf import checkpoints
from tests.hf.checkpoints import BLOCK, FORMATS, TENSOR, quantized
from tests.hf.helpers import LAYERS, count_calls, generate, prompt, row_error, small_config

TOLERANCE = 2**-4  # The dequantized model does not round its activations to 8 bits.


def addresses(model):
    stored = {name: getattr(x, "qdata", x) for name, x in model.state_dict().items()}
    return {name: (x.data_ptr(), x.dtype) for name, x in stored.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_every_layer_is_routed_and_the_logits_are_right(device, tmp_path, monkeypatch, name):
    model, stock = FORMATS[name](tmp_path)
    before = addresses(model.to(device))
    report = prepare(model)
    linears, experts = (4 * LAYERS, LAYERS) if "experts" in name else (7 * LAYERS, 0)
    assert (len(report.changed), report.skipped) == (linears + experts, {})

    calls = count_calls(monkeypatch, "scaled_mm", "grouped_mm")
    assert row_error(*generate(model, stock, prompt(5), 3)) < TOLERANCE
    assert (calls["scaled_mm"], calls["grouped_mm"]) == (3 * linears, 3 * 2 * experts)

    # The logits hardly feel one wrong layer.
    for path in report.changed:
        inputs = [(torch.randn(4, getattr(stock.get_submodule(path), "in_features", 256)) / 3).bfloat16()]
        if path.endswith("experts"):
            inputs += [torch.tensor([[0], [2], [1], [0]]), torch.ones(4, 1)]
        expected = stock.get_submodule(path)(inputs[0].float(), *inputs[1:])
        assert row_error(model.get_submodule(path)(*(x.to(device) for x in inputs)), expected) < TOLERANCE, path

    assert addresses(model) == before
    assert sum(buffer.nbytes for buffer in model.buffers()) < 2**15  # less than any one weight
    assert prepare(model) == report


@pytest.mark.parametrize("name", ["fine-grained experts", "fbgemm", "torchao row", "compressed int8 static"])
def test_generate_compiles_one_graph_with_our_attention(device, tmp_path, request, name):
    model, stock = FORMATS[name](tmp_path)
    prepare(model.to(device))
    model.set_attn_implementation("cutlass_ops")
    graphs = []

    def backend(graph, inputs, **_):
        graphs.append(graph.code)
        assert {type(x) for x in inputs} <= {torch.Tensor, nn.Parameter}  # A subclass costs host time at every step.
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    config = transformers.CompileConfig(backend=backend, fullgraph=True, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    request.addfinalizer(torch.compiler.reset)
    logits = generate(model, stock, prompt(5), 3, cache_implementation="static", compile_config=config)
    assert row_error(*logits) < TOLERANCE
    (graph,) = graphs
    assert graph.count("torch.ops.cutlass_ops.decode_attention") == LAYERS
    assert graph.count("torch.ops.cutlass_ops._fusable_scaled_mm") == (4 if "experts" in name else 7) * LAYERS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torchao row", {"quantize": 4, "merged_mm": 1, "dual_mm": 1, "scaled_mm": 2}),
        ("torchao tensor", {"quantize": 4, "merged_mm": 1, "dual_mm": 1, "scaled_mm": 2, "rms_norm": 2}),
        ("fbgemm", {"quantize": 7, "scaled_mm": 7}),  # Each linear has a bound of its own on its input.
        ("fine-grained", {"quantize": 4, "dual_mm": 1, "scaled_mm": 5}),
        ("compressed fp8", {"quantize": 4, "merged_mm": 1, "dual_mm": 1, "scaled_mm": 2}),
        ("compressed int8 static", {"scaled_mm": 7}),
    ],
)
def test_compiled_layers_are_fused_and_right(tmp_path, monkeypatch, request, name, expected):
    """The graph that the pass leaves is run as it is, with no code generated."""
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    model, stock = FORMATS[name](tmp_path)
    prepare(model)
    calls = Counter()

    def routed(graph, inputs):
        with V.set_fake_mode(detect_fake_mode(inputs)):
            view_to_reshape(graph)
            route_graph(graph.graph)
        calls.update(node.target._opname for node in graph.graph.nodes if node.target in LOWERINGS)
        if name.startswith("compressed"):  # Its scales are stored in bf16, and one cast serves them all.
            casts = graph.graph.find_nodes(op="call_function", target=CAST)
            assert not [cast for cast in casts if cast.args[0].op == "placeholder" and cast.meta["val"].shape[-1] == 1]
        graph.recompile()
        return make_boxed_func(graph)

    request.addfinalizer(torch.compiler.reset)
    backend = aot_autograd(fw_compiler=routed, decompositions=select_decomp_table())
    x = (torch.randn(2, 3, 256) / 20).bfloat16()
    angles = model.model.rotary_emb(x, torch.arange(3)[None])
    with torch.no_grad():
        out = torch.compile(model.model.layers[0], backend=backend, fullgraph=True)(x, position_embeddings=angles)
        meant = stock.model.layers[0](x.float(), position_embeddings=[angle.float() for angle in angles])
    assert calls == expected | {"decode_attention": 1}
    assert row_error(out, meant) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torchao row", "fine-grained", "compressed fp8", "compressed fp8 static"])
@torch.no_grad()
def test_our_backend_reads_the_scales_at_every_call(cuda, tmp_path, request, name):
    model, stock = FORMATS[name](tmp_path)
    prepare(model.to(cuda))
    torch.compiler.reset()
    request.addfinalizer(torch.compiler.reset)
    compiled, tokens = torch.compile(model, backend="cutlass_ops", fullgraph=True), prompt(0)["input_ids"][:, :3]
    assert row_error(compiled(tokens.to(cuda), use_cache=False).logits, stock(tokens).logits) < TOLERANCE

    layer = model.model.layers[1].mlp.down_proj
    scales = [x for name, x in layer.named_parameters() if name.startswith("weight_scale")] or [layer.weight.scale]
    scales[0].data.neg_()
    eager = model(tokens.to(cuda), use_cache=False).logits
    assert row_error(compiled(tokens.to(cuda), use_cache=False).logits, eager) < TOLERANCE


def experts_layer(tile, activations, gate, inner=128):
    """The layer, and the weights that it stands for."""
    config = small_config("qwen3_moe", num_experts=4, moe_intermediate_size=inner)
    config.swiglu_limit = 0.5 if gate == "clamped" else None
    layer = FP8Experts(config, None if tile == TENSOR else tile, activations, has_gate=gate != "none")
    layer.has_gate = gate != "none"  # Once a checkpoint has been loaded, the class overrides its argument.
    dense = []
    for name, halves in [("up_proj", 1) if gate == "none" else ("gate_up_proj", 2), ("down_proj", 1)]:
        weight, scale = getattr(layer, name), getattr(layer, name + "_scale_inv")
        parts = [quantized(part / 16, tile) for whole in torch.randn(weight.shape) for part in whole.chunk(halves)]
        values, scales, meant = (torch.stack(field) for field in zip(*parts, strict=True))
        weight.data, scale.data = values.view(weight.shape), scales.view(scale.shape)
        dense.append(meant.view(weight.shape))
    if activations == "static":
        layer.gate_up_proj_activation_scale.data = torch.tensor([0.02, 0.1, 0.003, 0.05])  # The third saturates.
        layer.down_proj_activation_scale.data = torch.tensor([0.1, 0.001, 0.03, 0.2])
    return layer, dense


@pytest.mark.parametrize("gate", ["swiglu", "clamped", "none"])
@pytest.mark.parametrize("activations", ["dynamic", "static"])
@pytest.mark.parametrize("tile", [BLOCK, TENSOR], ids=["block", "tensor"])
def test_experts_match_a_loop(device, tile, activations, gate):
    torch.manual_seed(0)
    layer, (up, down) = experts_layer(tile, activations, gate)
    x, weights = torch.randn(5, 256).bfloat16(), torch.rand(5, 2).bfloat16() + 0.5
    choices = torch.tensor([[2, 0], [1, 2], [0, 4], [4, 1], [2, 1]])  # Nobody takes expert 3, and 4 stands for none.

    def rounded(row, name, expert):
        """To FP8 and back, as the format does it."""
        row = row.bfloat16().float().view(-1, tile[1] or len(row))
        scale = getattr(layer, name)[expert].item() if activations == "static" else row.abs().amax(1, True) / 448
        return ((row / scale).clamp(-448, 448).to(checkpoints.E4M3).float() * scale).flatten()

    expected = torch.zeros(5, 256)
    for token, choice in (choices < 4).nonzero().tolist():
        expert = choices[token, choice]
        inner = up[expert] @ rounded(x[token], "gate_up_proj_activation_scale", expert)
        inner = F.silu(inner) if gate == "none" else layer._apply_gate(inner)
        inner = rounded(inner, "down_proj_activation_scale", expert)
        expected[token] += weights[token, choice] * (down[expert] @ inner)

    assert prepare(layer.to(device)).changed == {"": "fine-grained FP8"}
    assert (layer.cutlass_ops.fused_gate(layer) is not None) == (gate == "swiglu")
    assert row_error(layer(x.to(device), choices.to(device), weights.to(device)), expected) < 2**-5


@pytest.mark.parametrize("name", ["fbgemm", "torchao"])
def test_inputs_saturate_at_the_formats_bound(device, tmp_path, name):
    make = checkpoints.fbgemm if name == "fbgemm" else partial(checkpoints.torchao, activation_value_ub=1200.0)
    layer, dense = (model.model.layers[0].mlp.up_proj for model in make(tmp_path))
    prepare(layer.to(device))
    x = (torch.randn(3, 256) * 2000).bfloat16()
    assert row_error(layer(x.to(device)), dense(x.float().clamp(-1200, 1200))) < TOLERANCE


def test_a_prepared_model_saves_the_same_file(tmp_path):
    model, _ = checkpoints.fine_grained(tmp_path)
    model.save_pretrained(tmp_path / "before")
    prepare(model)
    model.save_pretrained(tmp_path / "after")
    before, after = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after"))
    assert before == after


def test_accelerates_wrapper_stays():
    hooks = pytest.importorskip("accelerate.hooks")

    class Negate(hooks.ModelHook):
        def pre_forward(self, module, x):
            return (-x,), {}

    layer = FP8Linear(128, 128)
    layer.weight.data = torch.eye(128).to(checkpoints.E4M3)
    prepare(hooks.add_hook_to_module(layer, Negate()))
    assert torch.equal(layer(torch.ones(1, 128).bfloat16()), -torch.ones(1, 128).bfloat16())


def assert_untouched(model):
    assert not any("forward" in vars(layer) or hasattr(layer, "cutlass_ops") for layer in model.modules())


def unloaded():
    layer = FP8Linear(256, 384, BLOCK, "static")
    layer.activation_scale.data.zero_()
    return layer


def misshapen():
    layer = FP8Linear(256, 384, BLOCK)
    layer.weight_scale_inv.data = layer.weight_scale_inv.T
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: FP8Linear(256, 256, (64, 64)), "its blocks are [64, 64]"),
        (lambda: FP8Linear(256, 256, BLOCK).bfloat16(), "its weight is torch.bfloat16"),
        (lambda: FP8Linear(256, 256, BLOCK).to("meta"), "offloaded"),
        (unloaded, "missing from the checkpoint"),
        (misshapen, "a scale of [2, 3]"),
        (lambda: FP8Experts(small_config("qwen3_moe", num_experts=2, moe_intermediate_size=200), BLOCK), "200 rows"),
    ],
)
def test_an_unsure_layout_is_named_and_left(make, reason):
    model = nn.Sequential(make())
    report = prepare(model)
    assert not report.changed and reason in report.skipped["0"] and reason in str(report)
    assert_untouched(model)


def test_experts_whose_static_scales_were_not_loaded_are_left(tmp_path, monkeypatch):
    def save_without(tensors, path, save=checkpoints.save_file):
        save({name: x for name, x in tensors.items() if "down_proj_activation_scale" not in name}, path)

    monkeypatch.setattr(checkpoints, "save_file", save_without)
    model, _ = FORMATS["fine-grained experts static"](tmp_path)
    reasons = list(prepare(model).skipped.values())
    assert len(reasons) == LAYERS and all("did not load its down_proj_activation_scale" in each for each in reasons)


def test_mxfp4_is_named_and_left():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = checkpoints.dense_model()
    assert prepare(model) == cutlass_ops.hf.Prepared()
    model.config.quantization_config = transformers.Mxfp4Config()
    model.experts = Mxfp4GptOssExperts(small_config("gpt_oss", num_local_experts=2))
    report = prepare(model)
    assert report.skipped[""].startswith("mxfp4:") and report.skipped["experts"].startswith("Mxfp4GptOssExperts:")
    assert_untouched(model)


def test_weight_only_fp8_is_left(tmp_path):
    model, _ = checkpoints.torchao(tmp_path, weight_only=True)
    assert set(prepare(model).skipped.values()) == {"torchao: it quantizes its weight alone"}
    assert_untouched(model)


def test_one_layer_that_needs_decompressing_leaves_them_all(tmp_path):
    model, stock = checkpoints.compressed_tensors(tmp_path, preset="W8A8", zero_points=True)
    report = prepare(model)
    assert not report.changed and len(report.skipped) == 7 * LAYERS
    assert "zero points" in report.skipped["model.layers.1.mlp.up_proj"]
    assert not any(hasattr(layer, "cutlass_ops") for layer in model.modules())
    assert row_error(*generate(model, stock, prompt(5), 2)) < TOLERANCE
