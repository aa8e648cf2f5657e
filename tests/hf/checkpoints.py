"""Small checkpoints in each format, each with the fp32 model that its weights stand for."""

import json
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.hf.helpers import small_config

E4M3 = torch.float8_e4m3fn
BLOCK = (128, 128)
ROW = (1, None)
TENSOR = (None, None)


def dense_model(kind="qwen2"):
    """Qwen2 has biases. Every expert is chosen, so that no near tie in the router decides a test."""
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128} if "moe" in kind else {}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(kind, **experts), dtype=torch.bfloat16)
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
    with (  # Loading asks for a GPU and for FBGEMM, and uses neither.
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


def compressed_tensors(folder, dtype=E4M3, weights="channel", inputs="token"):
    """Not loaded, since that takes the package: the layers are given the attributes and the hook that it gives them."""
    model, stock = dense_model(), dense_model().float()
    shared = {"num_bits": 8, "type": "int" if dtype == torch.int8 else "float", "symmetric": True}
    for name, layer in _projections(model):
        tile = {"channel": ROW, "tensor": TENSOR, "block": BLOCK}[weights]
        values, scale, stock.get_submodule(name).weight.data = quantized(layer.weight.data, tile, dtype, torch.bfloat16)
        layer.weight = nn.Parameter(values, requires_grad=False)
        layer.weight_scale = nn.Parameter(scale.flatten() if weights == "tensor" else scale, requires_grad=False)
        if inputs == "static":
            largest = 5.0 if layer.in_features == 256 and "o_proj" not in name else 1.5
            layer.input_scale = nn.Parameter(torch.tensor([largest / 127], dtype=torch.bfloat16), requires_grad=False)
        strategy = "tensor" if inputs == "static" else inputs
        layer.quantization_scheme = SimpleNamespace(
            weights=SimpleNamespace(**shared, strategy=weights, block_structure=list(BLOCK)),
            input_activations=SimpleNamespace(**shared, strategy=strategy, dynamic=inputs != "static", group_size=128),
            output_activations=None,
        )

    def decompress(*_):
        raise AssertionError("the weights would be widened")

    model.ct_decompress_hook = model.register_forward_pre_hook(decompress)
    return model, stock


def compressed_tensors_optimized(folder):
    """Not loaded either, but the layers are transformers' own."""
    from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear

    model, stock = dense_model(), dense_model().float()
    for name, layer in _projections(model):
        values, scale, stock.get_submodule(name).weight.data = quantized(layer.weight.data, ROW)
        new = CompressedTensorsFP8Linear(layer.in_features, layer.out_features)
        new.load_state_dict({"weight": values, "weight_scale": scale.T})
        new.bias = layer.bias
        model.set_submodule(name, new)
    return model, stock
