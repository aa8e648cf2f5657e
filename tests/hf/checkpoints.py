"""Small checkpoints in each format, each with the fp32 model that its weights stand for."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import CompressedTensorsConfig

from tests.hf.helpers import small_config

E4M3 = torch.float8_e4m3fn
BLOCK = (128, 128)
ROW = (1, None)
TENSOR = (None, None)


def dense_model(kind="qwen2", **changes):
    """Qwen2 has biases. Every expert is chosen, so that no near tie in the router decides a test."""
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128} if "moe" in kind else {}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(kind, **experts | changes), dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
        if "embed" in name:
            nn.init.normal_(parameter, std=0.2)
    return model.eval()


def quantized(weight, tile, dtype=E4M3, scale_dtype=torch.float32):
    """The stored values, a scale for each tile, and what they stand for. Scales differ, so that a mix-up shows."""
    n, k = weight.shape
    tiles = weight.float().view(n // (tile[0] or n), tile[0] or n, k // (tile[1] or k), tile[1] or k)
    scale = tiles.abs().amax((1, 3), keepdim=True) / (127 if dtype == torch.int8 else 448)
    scale = (scale * (1 + 3 * torch.rand_like(scale))).to(scale_dtype)
    values = tiles / scale.float()
    values = (values.round() if dtype == torch.int8 else values).to(dtype)
    return values.view(n, k), scale[:, 0, :, 0].contiguous(), (values.float() * scale.float()).view(n, k)


def _load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def _write(folder, kind, config, tile, scale_name, static=False):
    """Writes a checkpoint with one tensor an expert, as the hub's have, and returns the dequantized model."""
    dense_model(kind).save_pretrained(folder)
    file = folder / "model.safetensors"
    dense = load_file(file)
    stored = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight")]:
        layer = name.removesuffix("weight")
        stored[name], scale, dense[name] = quantized(dense[name], tile)
        stored[layer + scale_name] = scale.squeeze() if tile == TENSOR else scale
        if static and ".experts." in name:  # transformers loads these only if they are already stacked.
            projection = "down_proj" if "down_proj" in name else "gate_up_proj"
            stored[f"{name.split('.experts.')[0]}.experts.{projection}_activation_scale"] = 0.02 + torch.rand(3) / 20
        elif static:
            stored[layer + "activation_scale"] = 0.02 + torch.rand(()) / 20
    save_file(dense, folder / "dense.safetensors")
    (folder / "dense.safetensors").replace(file)
    stock = _load(folder, dtype=torch.float32, experts_implementation="eager")
    save_file(stored, folder / "stored.safetensors")
    (folder / "stored.safetensors").replace(file)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return stock


def fine_grained(folder, kind="qwen2", tile=BLOCK, activations="dynamic"):
    config = {
        "quant_method": "fp8", "activation_scheme": activations, "weight_block_size": None if tile == TENSOR else tile,
    }  # fmt: skip
    stock = _write(folder, kind, config, tile, "weight_scale_inv", static=activations == "static")
    # Without a GPU, this check has the weights dequantized.
    with mock.patch("transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment"):
        return _load(folder, dtype=torch.bfloat16), stock


def fbgemm(folder):
    stock = _write(folder, "qwen2", {"quant_method": "fbgemm_fp8"}, ROW, "weight_scale")
    with (  # Loading asks for a GPU and for FBGEMM, and uses neither. Of accelerate it uses this one function.
        mock.patch(
            "transformers.integrations.fbgemm_fp8.init_empty_weights", lambda **_: torch.device("meta"), create=True
        ),
        mock.patch("transformers.quantizers.quantizer_fbgemm_fp8.FbgemmFp8HfQuantizer.validate_environment"),
        mock.patch("transformers.integrations.fbgemm_fp8.get_quantize_fp8_per_row"),
    ):
        return _load(folder, dtype=torch.bfloat16), stock


def _projections(model):
    return [(name, layer) for name, layer in model.named_modules() if name.endswith("_proj")]


def torchao(folder, granularity="row", weight_only=False, **options):
    from torchao import quantization as ao

    by = {"row": ao.PerRow(), "tensor": ao.PerTensor(), "block": [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]}
    if weight_only:
        config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    else:
        config = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=by[granularity], set_inductor_config=False, **options
        )
    dense_model().save_pretrained(folder / "dense")
    stock = _load(folder / "dense", dtype=torch.float32)
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        model = _load(folder / "dense", dtype=torch.bfloat16, quantization_config=transformers.TorchAoConfig(config))
    if granularity != "block":  # torchao cannot read its own blockwise safetensors back.
        model.save_pretrained(folder / "stored")
        model = _load(folder / "stored", dtype=torch.bfloat16)
    for name, layer in _projections(model):
        stock.get_submodule(name).weight.data = layer.weight.dequantize(torch.float32)
    return model, stock


def _load_compressed(folder, **options):
    with pytest.warns(UserWarning, match="You passed `quantization_config`"):
        return _load(folder, dtype=torch.bfloat16, quantization_config=CompressedTensorsConfig(**options))


def compressed_tensors(folder, preset="FP8_DYNAMIC", static=False, zero_points=False, optimized=False):
    """Quantized and written by the package itself. `static` and `zero_points` change a preset's inputs."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization as ct

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    if static:
        scheme.input_activations = ct.QuantizationArgs(num_bits=8, type=scheme.weights.type, strategy="tensor")
    groups = {"all": scheme}
    if zero_points:  # in one layer
        inputs = scheme.input_activations.model_copy(update={"symmetric": False})
        groups["one"] = scheme.model_copy(
            update={"targets": ["model.layers.1.mlp.up_proj"], "input_activations": inputs}
        )
    model, stock = dense_model(), dense_model().float()
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    tile = {"channel": ROW, "tensor": TENSOR, "block": BLOCK}[scheme.weights.strategy]
    dtype = torch.int8 if scheme.weights.type == "int" else E4M3
    for name, layer in _projections(model):
        scale = quantized(layer.weight.data, tile, dtype, torch.bfloat16)[1]
        layer.weight_scale.data = scale.view_as(layer.weight_scale)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_((5.0 if layer.in_features == 256 and "o_proj" not in name else 1.5) / 127)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    for name, layer in _projections(_load_compressed(folder, dequantize=True)):
        stock.get_submodule(name).weight.data = layer.weight.data.float()
    if not optimized:
        return _load(folder, dtype=torch.bfloat16), stock

    def allow(quantizer, *args, **kwargs):  # Loading asks for a GPU, and does not use it.
        quantizer.use_fp8_kernel = True

    quantizer = "transformers.quantizers.quantizer_compressed_tensors.CompressedTensorsHfQuantizer"
    with mock.patch(f"{quantizer}.validate_environment", allow):
        return _load_compressed(folder, use_optimized_inference=True), stock


FORMATS = {
    "fine-grained": fine_grained,
    "fine-grained static": partial(fine_grained, activations="static"),
    "fine-grained tensor": partial(fine_grained, tile=TENSOR),
    "fine-grained tensor static": partial(fine_grained, tile=TENSOR, activations="static"),
    "fine-grained experts": partial(fine_grained, kind="qwen3_moe"),
    "fine-grained experts static": partial(fine_grained, kind="qwen3_moe", activations="static"),
    "fbgemm": fbgemm,
    "torchao row": torchao,
    "torchao tensor": partial(torchao, granularity="tensor"),
    "torchao block": partial(torchao, granularity="block"),
    "compressed fp8": compressed_tensors,
    "compressed fp8 static": partial(compressed_tensors, preset="FP8"),
    "compressed fp8 block": partial(compressed_tensors, preset="FP8_BLOCK"),
    "compressed fp8 optimized": partial(compressed_tensors, optimized=True),
    "compressed int8": partial(compressed_tensors, preset="W8A8"),
    "compressed int8 static": partial(compressed_tensors, preset="W8A8", static=True),
}
