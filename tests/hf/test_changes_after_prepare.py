"""A prepared model computes with what it holds now, in every format, with no second `prepare`."""

import copy
import io
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cutlass_ops.hf import prepare
from tests.hf import checkpoints
from tests.hf.checkpoints import FORMATS
from tests.hf.helpers import prompt, row_error

TOLERANCE = 2**-4  # for rounding the activations to 8 bits


@pytest.fixture(scope="module", params=FORMATS)
def loaded(request, tmp_path_factory):
    return FORMATS[request.param](tmp_path_factory.mktemp("checkpoint"))[0].model.layers[0].mlp


@pytest.fixture
def mlp(loaded, device):
    """One prepared MLP: three linears, or a router and experts."""
    mlp = copy.deepcopy(loaded).to(device)
    assert prepare(mlp).changed
    return mlp


@torch.no_grad()
def run(mlp, dtype=torch.bfloat16):
    x = torch.randn(1, 4, 256, generator=torch.Generator().manual_seed(0)) * 1.5
    return mlp(x.to(next(mlp.parameters()).device, torch.bfloat16).to(dtype))


def other_state(mlp):
    """Every weight has its rows turned by one, and every scale is larger."""
    state = copy.deepcopy(mlp.state_dict())
    for name, x in state.items():
        if hasattr(x, "qdata"):
            x.scale *= 1.5
        if "scale" in name:
            x *= 1.5
        elif (values := getattr(x, "qdata", x)).element_size() == 1:
            values.copy_(values.view(torch.int8).roll(1, -2).view(values.dtype))
    return state


def prepared_with(loaded, state, device):
    fresh = copy.deepcopy(loaded).to(device)
    fresh.load_state_dict(state)
    prepare(fresh)
    return fresh


@pytest.mark.parametrize("assign", [False, True], ids=["in place", "assign"])
def test_load_state_dict(loaded, mlp, device, assign):
    before, state = run(mlp), other_state(mlp)
    expected = run(prepared_with(loaded, state, device))
    mlp.load_state_dict(state, assign=assign)
    assert torch.equal(run(mlp), expected) and row_error(before, expected) > 0.5


def test_a_copy_has_its_own_weights(loaded, mlp, device):
    before, state = run(mlp), other_state(mlp)
    expected = run(prepared_with(loaded, state, device))
    for other in (copy.deepcopy(mlp), through_pickle(mlp)):
        assert torch.equal(run(other), before)
        other.load_state_dict(state)
        assert torch.equal(run(other), expected) and torch.equal(run(mlp), before)


def through_pickle(mlp):
    for layer in mlp.modules():
        vars(layer).pop("extra_repr", None)  # torchao's own cannot be pickled.
    file = io.BytesIO()
    torch.save(mlp, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_cast(mlp):
    before = run(mlp)
    assert torch.equal(run(mlp.to(torch.bfloat16)), before)
    for dtype in (torch.float32, torch.float16):
        out = run(mlp.to(dtype), dtype)
        assert out.dtype == dtype and row_error(out, before) < TOLERANCE
    assert sum(getattr(x, "qdata", x).element_size() == 1 for x in mlp.parameters()) >= 2


def test_a_move(mlp, device):
    before, state = run(mlp), copy.deepcopy(mlp.state_dict())
    assert torch.equal(run(mlp.to("cpu").to(device, torch.bfloat16)), before)
    mlp.to("meta").load_state_dict(state, assign=True)
    for name, buffer in list(mlp.named_buffers()):  # FBGEMM's bound is in no state dict.
        mlp.get_submodule(name.rpartition(".")[0]).input_scale_ub = torch.full_like(buffer, 1200, device=device)
    assert torch.equal(run(mlp), before)


def test_an_adapters_gradient_is_refused_and_not_dropped(mlp, device):
    x = torch.randn(1, 4, 256, device=device).bfloat16().requires_grad_()
    out = x + mlp.requires_grad_(False)(x)
    with pytest.raises((RuntimeError, NotImplementedError), match="has no backward"):
        out.sum().backward()


def test_a_plain_weight(mlp, device):
    x = torch.randn(3, 256, device=device).bfloat16()
    if hasattr(mlp, "experts"):
        layer, weights = mlp.experts, {}
        for name in ("gate_up_proj", "down_proj"):
            weights[name] = (torch.randn(getattr(layer, name).shape, device=device) / 16).bfloat16()
            setattr(layer, name, nn.Parameter(weights[name]))
        gate, up = F.linear(x.float(), weights["gate_up_proj"][1].float()).chunk(2, -1)
        expected = F.linear(F.silu(gate) * up, weights["down_proj"][1].float())
        out = layer(x, torch.ones(3, 1, dtype=torch.long, device=device), x.new_ones(3, 1))
    else:
        mlp.up_proj.weight = nn.Parameter(torch.randn(384, 256, device=device).bfloat16())
        out, expected = mlp.up_proj(x), F.linear(x.float(), mlp.up_proj.weight.float())
    assert row_error(out, expected) < 2**-6


@pytest.mark.parametrize("name", ["fine-grained static", "torchao row", "compressed int8"])
def test_compiled_code_follows(tmp_path, request, name):
    mlp = FORMATS[name](tmp_path)[0].model.layers[0].mlp
    prepare(mlp)
    torch.compiler.reset()
    request.addfinalizer(torch.compiler.reset)
    compiled = torch.compile(mlp, backend="eager", fullgraph=True)
    run(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for assign in (False, True):
            mlp.load_state_dict(other_state(mlp), assign=assign)
            assert torch.equal(run(compiled), run(mlp))
    mlp.up_proj.weight = nn.Parameter(torch.randn(384, 256).bfloat16())
    assert torch.equal(run(compiled), run(mlp))
    assert torch.equal(run(compiled.to("cpu", torch.bfloat16)), run(mlp))


def test_a_weight_in_another_of_torchaos_schemes(tmp_path):
    model, stock = checkpoints.torchao(tmp_path / "row")
    layer = model.model.layers[0].mlp.up_proj
    prepare(layer)
    x = torch.randn(3, 256).bfloat16()
    for index, options in enumerate([{"granularity": "block"}, {"granularity": "tensor"}, {"weight_only": True}]):
        other, stock = checkpoints.torchao(tmp_path / str(index), **options)
        layer.weight = other.model.layers[1].mlp.gate_proj.weight
        assert row_error(layer(x), stock.model.layers[1].mlp.gate_proj(x.float())) < TOLERANCE


@pytest.mark.parametrize("order", ["prepare first", "adapter first"])
@pytest.mark.parametrize("name", [name for name in FORMATS if not re.search("torchao|experts|static", name)])
@torch.no_grad()
def test_a_lora_is_merged_into_the_layers_own_format(tmp_path, name, order):
    peft = pytest.importorskip("peft")
    mlp, dense = (model.model.layers[0].mlp for model in FORMATS[name](tmp_path))
    if order == "prepare first":
        prepare(mlp)
    dtype, x = mlp.up_proj.weight.dtype, torch.randn(3, 256).bfloat16()
    lora = peft.LoraConfig(r=8, lora_alpha=24, target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(mlp, lora)
    if order == "adapter first":
        prepare(adapted)
    without = dense.up_proj(x.float())
    expected = without + F.linear(x.float(), mlp.up_proj.get_delta_weight("default").float())
    assert row_error(without, expected) > 0.5

    adapted.merge_adapter()
    assert row_error(mlp.up_proj(x), expected) < TOLERANCE
    adapted.unmerge_adapter()
    adapted.merge_and_unload(safe_merge=True)
    assert row_error(mlp.up_proj(x), expected) < TOLERANCE and mlp.up_proj.weight.dtype == dtype


@torch.no_grad()
def test_a_lora_that_peft_merges_into_torchaos_weights(tmp_path):
    peft = pytest.importorskip("peft")
    model, _ = checkpoints.torchao(tmp_path)
    prepare(model)
    without = model(**prompt(0)).logits
    lora = peft.LoraConfig(r=8, lora_alpha=24, target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora)
    expected = adapted(**prompt(0)).logits
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        merged = adapted.merge_and_unload()
    assert row_error(merged(**prompt(0)).logits, expected) < 0.15 < 0.5 < row_error(without, expected)


@torch.no_grad()
def test_the_gate_of_experts(tmp_path):
    model, _ = checkpoints.fine_grained(tmp_path, kind="qwen3_moe")
    mlp = model.model.layers[0].mlp
    prepare(mlp)
    assert run(mlp).any()
    hook = mlp.experts.act_fn.register_forward_hook(lambda layer, inputs, out: out * 0)
    assert not run(mlp).any()
    hook.remove()
    mlp.experts.limit = 0.0
    assert not run(mlp).any()
