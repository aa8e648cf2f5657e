"""Models with latent attention under `optimize`."""

import copy

import pytest
import torch

import cutlass_ops
from tests.hf.generating import error_against, inputs, slow_passes, stock_model
from tests.lowering.helpers import without_codegen

SIZES = dict(num_hidden_layers=1, qk_nope_head_dim=128, v_head_dim=128, kv_lora_rank=512)


def check_generate(device, caplog, weights=None):
    """Returns the report. The logits are about as close to float32 as they are with the cache expanded."""
    stock = stock_model("deepseek_v3", device, torch.bfloat16, **SIZES)
    exact, model, given = copy.deepcopy(stock).float(), copy.deepcopy(stock), inputs(device, 21, (0, 18))
    cutlass_ops.optimize(model, weights=weights)
    baseline = stock
    if weights:
        baseline = copy.deepcopy(stock)
        cutlass_ops.hf.quantizing.quantize_weights(baseline, weights)

    with cutlass_ops.record() as report:
        error = error_against(exact, model, given)

    assert error < 1.5 * error_against(exact, baseline, given) and not slow_passes(caplog)
    attentions = [call for call in report.rewrites if "attention" in call.op]
    assert {call.op for call in attentions} == {"attention", "latent_attention"}
    assert all(call.shapes["v"][3] == SIZES["v_head_dim"] for call in attentions if call.op == "attention")
    return report


def test_an_fp8_model_decodes_on_its_latent_cache(caplog, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    with without_codegen():
        report = check_generate("cpu", caplog, "fp8")

    assert all("unquantized cache" in call.folded for call in report.rewrites if call.op == "latent_attention")


@pytest.mark.gpu
def test_on_our_kernels(cuda, caplog, monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_KERNELS")
    # The dense layers stay on stock, which saves compiling a kernel for each of their epilogues.
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "mm,dual_mm,merged_mm,norm,matmul_prologue")

    report = check_generate(cuda, caplog)

    assert all(call.kernel != "reference" for call in report.rewrites)
