"""`from_pretrained`, and `optimize` on a model that another package loaded, against the dequantized model."""

import copy
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import cutlass_ops
from cutlass_ops.hf import from_pretrained, prepare
from tests.hf import checkpoints
from tests.hf import packed_checkpoints as packed
from tests.hf.generating import error_against, inputs, slow_passes
from tests.hf.helpers import LAYERS, prompt, row_error
from tests.hf.packed_checkpoints import PACKED, edit_config, edit_tensors

TOLERANCE = 2**-5  # bf16 against fp32
TOLERANCE_8_BITS = 2**-4  # The dequantized model does not round its activations to 8 bits.
UP = "model.layers.1.mlp.up_proj"


def load(folder, device="cpu", **options):
    return from_pretrained(folder, **options | ({"device_map": "cpu"} if device == "cpu" else {}))


@torch.no_grad()
def assert_computes(model, stock, tolerance=TOLERANCE):
    """The logits hardly feel one wrong layer, so each is compared too."""
    tokens, report = prompt(0)["input_ids"], prepare(model)
    assert row_error(model(tokens.to(model.device)).logits, stock(tokens).logits) < tolerance
    assert report.changed and not report.skipped
    for path in report.changed:
        layer = model.get_submodule(path)
        given = [(torch.randn(4, getattr(layer, "in_features", 256)) / 3).to(model.dtype)]
        if path.endswith("experts"):
            given += [torch.tensor([[0], [2], [1], [0]]), torch.ones(4, 1)]
        expected = stock.get_submodule(path)(given[0].float(), *given[1:])
        assert row_error(layer(*(x.to(model.device) for x in given)), expected) < tolerance, path
    return report.changed


def held_bytes(model):
    return sum(x.untyped_storage().nbytes() for x in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("name", PACKED)
def test_packed_formats_compute_the_checkpoints_model(device, tmp_path, name):
    stock = PACKED[name](tmp_path)
    model = load(tmp_path, device)
    assert model.device.type == device
    assert_computes(model, stock)
    assert held_bytes(model) < 1.1 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "name", [name for name in checkpoints.FORMATS if "torchao" not in name and "optimized" not in name]
)
def test_8_bit_formats_compute_the_checkpoints_model(device, tmp_path, name):
    _, stock = checkpoints.FORMATS[name](tmp_path)
    model = load(tmp_path, device)
    assert len(assert_computes(model, stock, TOLERANCE_8_BITS)) == (5 if "experts" in name else 7) * LAYERS
    assert held_bytes(model) < 1.1 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_fp8_experts_by_row_are_stacked(device, tmp_path, kind):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 3} if kind == "mixtral" else {}
    stock = packed.compressed(tmp_path, "FP8_DYNAMIC", kind=kind, **sizes)
    assert "model.layers.0.mlp.experts" in assert_computes(load(tmp_path, device), stock, 1.5 * TOLERANCE_8_BITS)


def test_inputs_that_we_cannot_quantize_stay_in_16_bits(tmp_path):
    _, stock = checkpoints.compressed_tensors(tmp_path, preset="W8A8", zero_points=True)
    formats = assert_computes(load(tmp_path), stock, TOLERANCE_8_BITS)
    assert [name for name, text in formats.items() if "16 bits" in text] == [UP]


def test_torchao_and_plain_checkpoints_load_as_in_transformers(tmp_path):
    _, stock = checkpoints.torchao(tmp_path)
    assert_computes(load(tmp_path / "stored"), stock, TOLERANCE_8_BITS)
    model, info = load(
        tmp_path / "dense", dtype="float32", attn_implementation="eager", use_cache=False, output_loading_info=True
    )
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float32, "eager", False)
    assert not info["missing_keys"]


def test_no_other_package_is_needed(tmp_path):
    packed.compressed(tmp_path)
    absent = "compressed_tensors", "torchao", "accelerate", "bitsandbytes", "peft"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import cutlass_ops;"
        f"print(cutlass_ops.hf.prepare(cutlass_ops.hf.from_pretrained({str(tmp_path)!r})))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "14 changed, 0 skipped" in result.stdout, result.stderr
    assert "UNEXPECTED" not in result.stderr


@pytest.mark.parametrize("name", ["gptq", "gptq act-order experts"])
def test_generate_is_compiled(device, tmp_path, traced, caplog, name):
    stock = PACKED[name](tmp_path).to(device)
    model = load(tmp_path, device)
    assert error_against(stock, model, inputs(device)) < TOLERANCE
    assert traced and not slow_passes(caplog)


def shard(folder):
    """A layer's tensors end up in different files."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()


def pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_old_autogptq(folder):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith("g_idx")]:
            del tensors[name]
            tensors.setdefault(name.replace("g_idx", "bias"), torch.zeros(tensors[name[:-5] + "scales"].shape[1]))

    edit_tensors(folder, edit)
    edit_config(folder, quantization_config=None, dtype="float32")
    settings = {"bits": 4, "group_size": 128, "desc_act": False, "model_file_base_name": "gptq_model-4bit-128g"}
    (folder / "quantize_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")


def as_old_autoawq(folder):
    edit_config(folder, quantization_config=None)
    settings = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))


def as_old_compressed_tensors(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=None, compression_config=settings)


def in_capitals(folder):
    edit_config(folder, quantization_config={"quant_method": "GPTQ", "bits": "4", "format": "GPTQ", "sym": "True"})


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (packed.gptq, shard),
        (packed.awq, pickle),
        (packed.gptq, as_old_autogptq),
        (packed.awq, as_old_autoawq),
        (packed.compressed, as_old_compressed_tensors),
        (packed.gptq, in_capitals),
    ],
)
def test_checkpoints_as_they_are_written(tmp_path, make, change):
    stock = make(tmp_path)
    change(tmp_path)
    assert len(assert_computes(load(tmp_path), stock)) == 7 * LAYERS


def test_a_bias_that_only_the_checkpoint_has_is_added(tmp_path):
    stock, bias = packed.gptq(tmp_path), torch.randn(384).bfloat16() / 9
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.bias": bias}))
    stock.get_submodule(UP).bias = nn.Parameter(bias.float())
    assert_computes(load(tmp_path), stock)


def with_settings(**changes):
    def change(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_config(folder, quantization_config=settings | changes)

    return change


def with_tensor(name, change):
    def edit(tensors):
        if (tensor := change(tensors.pop(name, None))) is not None:
            tensors[name] = tensor

    return partial(edit_tensors, edit=edit)


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_settings(bits=3), "bits is 3; it must be 4 or 8"),
        (with_settings(bits=8), r"qweight has shape \[.*; it must be"),
        (with_settings(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (with_settings(checkpoint_format="gptq_v2"), "checkpoint_format does not match"),
        (with_settings(quant_method="hqq"), "quant_method is 'hqq'"),
        (with_settings(quant_method="awq", version="gemv"), "version is 'gemv'"),
        (with_settings(quant_method="compressed-tensors", transform_config={"a": 1}), "transform_config"),
        (with_tensor(f"{UP}.scales", lambda _: None), f"{UP} cannot be loaded: its scales is missing"),
        (with_tensor(f"{UP}.qweight", lambda _: None), f"{UP} cannot be loaded: its qweight is missing"),
        (with_tensor(f"{UP}.qweight", lambda x: x[:-1]), rf"{UP} cannot be loaded: its qweight has shape \[31, 384\]"),
        (with_tensor(f"{UP}.g_idx", lambda x: x + 1), f"{UP} cannot be loaded: its rows are in groups 1 to 2"),
        (with_tensor(f"{UP}.pre_scale", lambda _: torch.ones(256)), f"{UP} cannot be loaded: it has pre_scale"),
        (with_tensor("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(384)), "only linears and experts"),
        (with_tensor("model.norm.weight", lambda _: None), "lacks the tensors model.norm.weight"),
        (partial(edit_config, quantization_config=None), "has quantized tensors, such as"),
        (truncate, "model.safetensors is truncated"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, change, message):
    packed.gptq(tmp_path)
    change(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_an_experts_gate_and_up_must_share_an_order(tmp_path):
    PACKED["gptq act-order experts"](tmp_path)
    with_tensor("model.layers.1.mlp.experts.2.up_proj.g_idx", lambda x: x.flip(0))(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts cannot be loaded: .* different act-orders"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": torch.float32}, "dtype is torch.float32"), ({"quantization_config": {}}, "quantization_config was")],
)
def test_options_that_cannot_hold_are_refused(tmp_path, options, message):
    packed.gptq(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **options)


def test_a_loaded_model_is_copied_and_cast_but_not_saved(tmp_path):
    stock = packed.awq(tmp_path)
    model = load(tmp_path)
    assert_computes(copy.deepcopy(model).to(torch.float16), stock)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")


def test_an_adapter_runs_and_is_not_merged(tmp_path):
    peft = pytest.importorskip("peft")
    stock = packed.gptq(tmp_path)
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(stock, config)
    stock.save_pretrained(tmp_path / "adapter")
    model, tokens = peft.PeftModel.from_pretrained(load(tmp_path), tmp_path / "adapter"), prompt(0)["input_ids"]
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_adapter()
    with torch.no_grad():
        assert row_error(model(tokens).logits, stock(tokens).logits) < TOLERANCE


def test_optimize_repacks_what_compressed_tensors_loaded(device, tmp_path, untraced):
    stock = packed.compressed(tmp_path, "W4A16_ASYM")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    before = held_bytes(model)
    assert not cutlass_ops.optimize(model).off
    assert len(assert_computes(model, stock)) == 7 * LAYERS
    assert held_bytes(model) < 1.1 * before


class BackendLinear(nn.Module):
    """A GPTQ backend's layer, which has turned the checkpoint's version 1 into version 2."""

    def __init__(self, tensors, dense, rearranges):
        super().__init__()
        self.out_features, self.in_features, self.dense = *dense.weight.shape, [dense]
        self.bias = None
        for name in ("qweight", "qzeros", "scales", "g_idx"):
            self.register_buffer(name, tensors[f"{UP}.{name}"].clone())
        self.qzeros += 0x11111111
        self.qweight = self.qweight.flip(0) if rearranges else self.qweight

    def forward(self, x):
        return self.dense[0](x.float()).to(x.dtype)


@pytest.mark.parametrize("rearranges", [False, True])
def test_optimize_repacks_a_backends_layer_only_if_that_gives_its_output(tmp_path, untraced, rearranges):
    stock = packed.gptq(tmp_path, sym=False, desc_act=True)
    model = copy.deepcopy(stock).bfloat16()
    model.config.quantization_config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    model.set_submodule(
        UP, BackendLinear(load_file(tmp_path / "model.safetensors"), stock.get_submodule(UP), rearranges)
    )
    summary = cutlass_ops.optimize(model)
    if rearranges:
        assert "from_pretrained" in summary.off["repacking"] and isinstance(model.get_submodule(UP), BackendLinear)
    else:
        assert assert_computes(model, stock) == {UP: "GPTQ int4"}
