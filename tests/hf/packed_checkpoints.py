"""Small checkpoints with packed weights, each with the fp32 model that its weights stand for."""

import json
import zlib
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.hf.checkpoints import dense_model
from tests.packing.test_checkpoints import awq_tensors, gptq_tensors

PROJECTIONS = ("_proj", ".w1", ".w2", ".w3", ".c_attn", ".c_fc")


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: x for key, x in settings.items() if x is not None}))


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()  # A model may still map the old file.
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")


def write(folder, config, convert, kind="qwen2", left_out=(), **changes):
    """`convert` gives a layer's `[N, K]` weight as tensors by name, and the weight that they stand for."""
    dense_model(kind, **changes).save_pretrained(folder)
    stored = {}

    def dequantize(tensors):
        for key in list(tensors):
            layer = key.removesuffix(".weight")
            if layer.endswith(PROJECTIONS) and not layer.endswith(tuple(left_out)):
                turn = torch.t if kind == "gpt2" else torch.clone
                own, meant = convert(turn(tensors[key]).float(), layer)
                stored.update({f"{layer}.{name}": x for name, x in own.items()})
                tensors[key] = turn(meant)
            else:
                stored[key] = tensors[key]

    return _finish(folder, dequantize, stored, config)


def _finish(folder, dequantize, stored, config):
    """Returns the model that `dequantize` makes of the folder's, which then gets the tensors that it has stored."""
    edit_tensors(folder, dequantize)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    edit_tensors(folder, lambda tensors: (tensors.clear(), tensors.update(stored)))
    edit_config(folder, quantization_config=config)
    return stock.eval()


def rounded(weight, bits, group, symmetric=False, order=None):
    """Unsigned integers with their scales and zero points, the group of each row, and what they stand for."""
    values, top = weight.T, 2**bits - 1
    rows = torch.arange(len(values)) if order is None else torch.randperm(len(values), generator=order)
    g_idx = rows // (group if group > 0 else len(values))
    largest = torch.stack([values[g_idx == index].abs().amax(0) for index in range(g_idx.max() + 1)])
    scales = (largest * (2 + torch.rand_like(largest)) / top).half()
    zeros = torch.randint(0 if symmetric else -2, 1 if symmetric else 3, scales.shape) + 2 ** (bits - 1)
    q = (values / scales[g_idx] + zeros[g_idx]).round().clamp(0, top)
    inputs = dict(q=q.long(), scales=scales, zeros=zeros, bits=bits)
    return inputs, g_idx.int(), ((q - zeros[g_idx]) * scales[g_idx].float()).T


def gptq(folder, bits=4, group=128, sym=True, desc_act=False, version="gptq", **options):
    def convert(weight, layer):
        # An act-order comes from a layer's inputs, which the gate and up share.
        order = torch.Generator().manual_seed(zlib.crc32(layer.replace("gate_proj", "up_proj").encode()))
        inputs, g_idx, meant = rounded(weight, bits, group, sym, order if desc_act else None)
        tensors = gptq_tensors(inputs, int(version == "gptq"), g_idx)
        del tensors["bits"]
        return tensors, meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return write(folder, config | {"checkpoint_format": version}, convert, **options)


def awq(folder, group=128, **options):
    def convert(weight, layer):
        inputs, _, meant = rounded(weight, 4, group)
        return awq_tensors(inputs), meant

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return write(folder, config, convert, **options)


def compressed(folder, preset="W4A16", inputs=True, **options):
    """Each layer is compressed, and decompressed again, by the package itself."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import compressors
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization import utils

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = scheme.input_activations if inputs else None
    arguments, layout = scheme.weights, compressors.format.infer_module_format(torch.nn.Linear, scheme).value
    compressor = compressors.BaseCompressor.get_value_from_registry(layout)

    def convert(weight, layer):
        groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1])) * (
            1 + torch.rand(len(weight), 1, 1)
        )
        state, whole = {"weight": weight}, None
        if arguments.strategy == "tensor_group":
            whole = state["weight_global_scale"] = utils.generate_gparam(groups.min(), groups.max())
        scale, zero = utils.calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale=whole)
        scale = scale.bfloat16() if arguments.num_bits == 8 or arguments.type == "int" else scale
        stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head"], format=layout, quantization_status="compressed"
    )
    return write(folder, config.model_dump(mode="json"), convert, **options)


def nf4(folder, double=True, storage="uint8", **options):
    """Each layer is quantized, and dequantized again, by the package itself."""
    functional = pytest.importorskip("bitsandbytes.functional")

    def convert(weight, layer):
        stored, state = functional.quantize_4bit(
            weight, blocksize=64, compress_statistics=double, quant_type="nf4", quant_storage=getattr(torch, storage)
        )
        own = {f"weight.{name}": x.clone() for name, x in state.as_dict(packed=True).items()}
        return {"weight": stored, **own}, functional.dequantize_4bit(stored, state)

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double, bnb_4bit_quant_storage=storage
    )
    return write(folder, config.to_dict(), convert, **options)


def gpt_oss(folder):
    """The experts' bytes are random, and transformers says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense_model("gpt_oss", num_local_experts=3, num_experts_per_tok=3).save_pretrained(folder)
    stored = {}

    def dequantize(tensors):
        stored.update(tensors)
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, k, n = stored.pop(key).shape
            blocks = stored[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = stored[f"{key}_scales"] = torch.randint(118, 122, blocks.shape[:3], dtype=torch.uint8)
            tensors[key] = convert_moe_packed_tensors(blocks, scales)

    return _finish(folder, dequantize, stored, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


PACKED = {
    "gptq": gptq,
    "gptq v2 asymmetric": partial(gptq, sym=False, version="gptq_v2", group=32),
    "gptq act-order": partial(gptq, sym=False, desc_act=True),
    "gptq 8 bits": partial(gptq, bits=8, group=-1),
    "gptq large and short groups": partial(gptq, group=256, desc_act=True),
    "gptq conv1d": partial(gptq, kind="gpt2", n_inner=384),
    "awq": partial(awq, left_out=["k_proj", "1.mlp.down_proj"]),
    "compressed w4a16": compressed,
    "compressed w4a16 asymmetric": partial(compressed, preset="W4A16_ASYM"),
    "compressed w8a16": partial(compressed, preset="W8A16"),
    "compressed w4a8": partial(compressed, preset="W4A8"),
    "compressed nvfp4": partial(compressed, preset="NVFP4"),
    "compressed mxfp4": partial(compressed, preset="MXFP4A16"),
    "compressed fp8 weights": partial(compressed, preset="FP8_DYNAMIC", inputs=False),
    "nf4": nf4,
    "nf4 in bf16 words, across rows": partial(nf4, double=False, storage="bfloat16", intermediate_size=96),
    "gpt-oss": gpt_oss,
    "gptq experts": partial(gptq, kind="qwen3_moe"),
    "gptq act-order experts": partial(gptq, kind="qwen3_moe", group=32, sym=False, desc_act=True),
    "awq experts": partial(awq, kind="mixtral", num_local_experts=3, num_experts_per_tok=3),
    "compressed nvfp4 experts": partial(compressed, preset="NVFP4A16", kind="qwen3_moe"),
    "compressed int8 experts": partial(
        compressed, preset="W8A8", kind="qwen3_moe", left_out=["q_proj", "k_proj", "v_proj", "o_proj"]
    ),
}
