"""`optimize(model, weights=...)`."""

import copy

import pytest
import torch
from torch import nn

import cutlass_ops
from cutlass_ops.hf import from_pretrained, prepare
from tests.hf.checkpoints import dense_model
from tests.hf.generating import error_against, inputs, slow_passes
from tests.hf.helpers import LAYERS, row_error

# Of one layer's output. A step of 4 bits is about a third of a normal weight's deviation, and errs by 1 / √12 of it.
ERRORS = {"fp8": 2**-4, "int8": 2**-6, "int4": 2**-3}
DOWN = "model.layers.0.mlp.down_proj"


def state(model):
    return {name: x.clone() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@pytest.mark.parametrize("weights", ERRORS)
@torch.no_grad()
def test_each_layer_is_as_close_as_its_format_allows(device, untraced, weights, kind):
    model = dense_model(kind).to(device)
    stock, before = copy.deepcopy(model).float(), sum(x.nbytes for x in model.state_dict().values())
    assert cutlass_ops.optimize(model, weights=weights).on["weights"].endswith(weights)
    changed = prepare(model).changed
    assert len(changed) == (7 if kind == "qwen2" else 4) * LAYERS and "lm_head" not in changed
    for name in changed:
        x = torch.randn(5, model.get_submodule(name).in_features, device=device).bfloat16()
        assert row_error(model.get_submodule(name)(x), stock.get_submodule(name)(x.float())) < ERRORS[weights], name
    saved = before - sum(x.nbytes for x in model.state_dict().values())
    assert saved > (0.7 if weights == "int4" else 0.48) * sum(
        2 * stock.get_submodule(x).weight.numel() for x in changed
    )


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("weights", ERRORS)
@torch.no_grad()
def test_experts_are_quantized_and_routers_are_not(device, untraced, weights, kind):
    model = dense_model(kind, **{"num_local_experts": 3, "num_experts_per_tok": 3} if kind == "gpt_oss" else {})
    stock = copy.deepcopy(model).float()
    cutlass_ops.optimize(model.to(device), weights=weights)
    assert len(prepare(model).changed) == 5 * LAYERS
    given = torch.randn(4, 256).bfloat16(), torch.tensor([[0, 1], [2, 0], [1, 2], [0, 2]]), torch.rand(4, 2) + 0.5
    got = model.model.layers[0].mlp.experts(*(x.to(device) for x in given))
    assert row_error(got, stock.model.layers[0].mlp.experts(given[0].float(), *given[1:])) < 2 * ERRORS[weights]


def test_generate_follows_a_model_that_is_quantized_after_its_first_call(device, traced, caplog):
    model = dense_model().to(device)
    cutlass_ops.optimize(model)
    model.generate(**inputs(device), max_new_tokens=2)
    cutlass_ops.optimize(model, weights="int4")
    exact = dense_model().float().to(device)
    for name in prepare(model).changed:
        exact.get_submodule(name).weight.data = model.get_submodule(name).weight.dequantize().T
    assert error_against(exact, model, inputs(device)) < 2**-5
    assert not slow_passes(caplog)


def test_from_pretrained_quantizes_as_optimize_does(tmp_path, untraced):
    (model := dense_model()).save_pretrained(tmp_path)
    cutlass_ops.optimize(model, weights="int4")
    loaded = from_pretrained(tmp_path, weights="int4", device_map="cpu")
    torch.testing.assert_close(state(loaded), state(model), rtol=0, atol=0)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")


def test_hooks_and_adapters_stay(untraced):
    peft = pytest.importorskip("peft")
    model, calls = dense_model(), []
    model.get_submodule(DOWN).register_forward_hook(lambda *_: calls.append(1))
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"]))
    cutlass_ops.optimize(wrapped, weights="int8")
    changed = prepare(model).changed
    assert len(changed) == 7 * LAYERS and f"{DOWN}.base_layer" in changed
    wrapped(**inputs("cpu"))
    assert calls == [1]
    with pytest.raises(ValueError, match="cannot be merged"):
        wrapped.merge_adapter()


def test_a_weight_that_the_model_reads_itself_is_left(untraced):
    class Mlp(nn.Module):
        def forward(self, x):
            return self.down_proj(x @ self.up_proj.weight.float().T)

    model = dense_model()
    model.model.layers[0].mlp.__class__ = Mlp
    assert cutlass_ops.optimize(model, weights="fp8").off["other weights"] == "the model reads its weight directly"
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


def poisoned(model):
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    return model


@pytest.mark.parametrize(
    ("change", "weights", "message"),
    [
        (nn.Module.eval, "int3", "weights is 'int3'"),
        (nn.Module.float, "int4", "must be in bf16 or fp16"),
        (poisoned, "fp8", "layers.1.mlp.up_proj has a weight that is NaN"),
    ],
)
def test_a_refusal_changes_nothing(untraced, change, weights, message):
    model = change(dense_model())
    before = state(model)
    with pytest.raises(ValueError, match=message):
        cutlass_ops.optimize(model, weights=weights)
    torch.testing.assert_close(state(model), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("weights", ["fp8", "int4"])
@pytest.mark.parametrize(("experts", "chosen"), [(3, 3), (8, 2)])
def test_quantized_experts_compile_once(device, traced, caplog, weights, experts, chosen):
    model = dense_model("qwen3_moe", num_experts=experts, num_experts_per_tok=chosen).to(device)
    cutlass_ops.optimize(model, weights=weights)
    model.generate(**inputs(device, 5, (0,)), max_new_tokens=2)
    compiled = len(traced)
    model.generate(**inputs(device, 70, (0, 3)), max_new_tokens=2)
    assert len(traced) == compiled == 5 and not slow_passes(caplog)
