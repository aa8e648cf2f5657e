"""Compiled graphs on the real kernels: what fake CUDA tensors cannot show."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    BF16_LAYER,
    FP8_LAYER,
    HEAD,
    compile_and_run,
    decode,
    eager,
    left_padded_prompt,
    linear,
    matmul_inputs,
    quantize_to_fp8,
    routed,
    tiny_model,
    worst_row_error,
)

pytestmark = pytest.mark.gpu

BF16_EPS = torch.finfo(BF16).eps


def our_launches(run):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    on_device = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum("cutlass_ops" in event.name for event in on_device)


def test_cuda_graphs_replay_on_new_inputs_and_sizes(cuda):
    def layer(x, w, scale_x, scale_w, bias, residual, dtype=BF16):
        return F.silu(linear(x, w, scale_x, scale_w, dtype) + bias) + residual

    def inputs(m):
        bias, residual = (torch.randn(shape, dtype=BF16, device=cuda) for shape in [(256,), (m, 256)])
        return *matmul_inputs(m=m, n=256, k=512, device=cuda), bias, residual

    counters.clear()
    compiled = torch.compile(layer, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for m in [5] * 3 + [300] * 3 + [5]:  # Each size is warmed up, captured, then replayed.
            args = inputs(m)
            assert worst_row_error(compiled(*args), eager(layer, *args, torch.float64)) < BF16_EPS

    assert [call.folded for call in report.rewrites] == [("bias", "silu", "residual")]
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert our_launches(lambda: compiled(*args)) >= 1


@pytest.mark.parametrize(
    ("backend", "form", "folded"),
    [
        (SDPBackend.CUDNN_ATTENTION, "cudnn", "bool mask"),
        (SDPBackend.CUDNN_ATTENTION, "cudnn", "is_causal"),
        (SDPBackend.EFFICIENT_ATTENTION, "efficient", "bool mask"),
        (SDPBackend.FLASH_ATTENTION, "flash", None),
    ],
    ids=["cudnn with a mask", "cudnn causal", "efficient with a mask", "flash"],
)
def test_each_form_of_sdpa(cuda, backend, form, folded):
    def attend(q, k, v, mask):
        k, v = (x.repeat_interleave(4, dim=1) for x in (k, v))
        options = {"bool mask": {"attn_mask": mask}, "is_causal": {"is_causal": True}, None: {}}[folded]
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, scale=0.2, **options)

    q = torch.randn(2, 3, 8, 64, dtype=BF16, device=cuda)
    k, v = (torch.randn(2, 2, 301, 64, dtype=BF16, device=cuda) for _ in range(2))
    mask = torch.rand(2, 1, 3, 301, device=cuda) > 0.5

    with sdpa_kernel(backend):
        result, report = compile_and_run(attend, q, k, v, mask)

    (call,) = report.rewrites
    assert form in call.replaces
    assert call.folded == tuple(filter(None, ("repeat_kv", folded)))
    assert worst_row_error(result, attend(q.double(), k.double(), v.double(), mask)) < BF16_EPS


def test_causal_flash_matches_stock(cuda):
    def attend(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    q, k, v = (torch.randn(2, 4, length, 64, dtype=BF16, device=cuda) for length in (3, 9, 9))

    result, report = compile_and_run(attend, q, k, v)

    assert report.rewrites[0].folded == ("is_causal",)
    assert worst_row_error(result, attend(q, k, v)) < BF16_EPS


@pytest.mark.parametrize(("weights", "lengths"), [("fp8", [40, 7, 23]), ("fp8", [40]), ("bf16", [40, 7, 23])], ids=str)
def test_llama_under_cuda_graphs(cuda, weights, lengths):
    from transformers import StaticCache

    model = tiny_model(layers=2, device=cuda)
    prompt, mask = left_padded_prompt(lengths, cuda)
    tokens = torch.randint(1, 128, (len(lengths), 6), device=cuda)

    def logits(model, step):
        return decode(model, step, StaticCache(model.config, max_cache_len=46), prompt, mask, tokens)

    precise = copy.deepcopy(model).float()
    exact = logits(precise, precise)
    if weights == "fp8":
        quantize_to_fp8(model.model)
    stock = logits(model, model)
    counters.clear()
    # torchao turns this tuning on for its users. It changes what Inductor makes of a matmul with one row.
    with cutlass_ops.record() as report, torch._inductor.config.patch(coordinate_descent_tuning=len(lengths) == 1):
        ours = logits(model, torch.compile(model, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True))

    # With the tuning, Inductor writes the rotary's outer product as a sum.
    assert {each.module for each in report.skipped} <= ({"model.rotary_emb"} if len(lengths) == 1 else set())
    assert routed(report) == [*(FP8_LAYER if weights == "fp8" else BF16_LAYER) * 2, *HEAD]
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)


def test_norms_over_heads_under_cuda_graphs(cuda):
    """Qwen3 has them between the projections and the rotary, so that Inductor joins two reductions."""
    from transformers import StaticCache

    model = tiny_model("Qwen3", layers=2, device=cuda, head_dim=64)
    prompt, mask = left_padded_prompt([40], cuda)
    tokens = torch.randint(1, 128, (1, 6), device=cuda)

    def logits(model, step):
        return decode(model, step, StaticCache(model.config, max_cache_len=46), prompt, mask, tokens)

    exact, stock = (logits(each, each) for each in (copy.deepcopy(model).float(), model))
    with cutlass_ops.record() as report:
        ours = logits(model, torch.compile(model, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True))

    assert routed(report) == [*BF16_LAYER * 2, *HEAD]
    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)


def test_generate_after_enable(cuda):
    from transformers import DynamicCache

    model = tiny_model(device=cuda)
    prompt, mask = left_padded_prompt([40, 7], cuda)

    def generate():
        return model.generate(
            prompt, attention_mask=mask, cache_implementation="static", max_new_tokens=6, do_sample=False,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip

    cutlass_ops.enable()
    with cutlass_ops.record() as report:
        output = generate()

    assert routed(report) == [*BF16_LAYER, *HEAD]
    tokens = output.sequences[:, 40:-1]
    assert our_launches(generate) >= tokens.shape[1]
    precise = tiny_model(device=cuda).float()
    precise.load_state_dict(model.state_dict())
    exact, stock = (decode(each, each, DynamicCache(), prompt, mask, tokens) for each in (precise, model))
    assert worst_row_error(torch.stack(output.logits[1:], 1), exact) < 1.5 * worst_row_error(stock, exact)


def test_torchao_training(cuda):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)).to(cuda, BF16)
    convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name("rowwise"))
    x, weights = torch.randn(2, 256, 256, dtype=BF16, device=cuda)

    def gradients(run):
        leaf = x.clone().requires_grad_()
        result = run(leaf)
        return result, *torch.autograd.grad((result * weights).sum(), (leaf, model[0].weight))

    with cutlass_ops.record() as report:
        ours = gradients(torch.compile(model, backend="cutlass_ops", fullgraph=True))

    assert [call.folded for call in report.rewrites] == [(), *[("row scale", "column scale")] * 2]
    for actual, expected in zip(ours, eager(gradients, model), strict=True):
        assert worst_row_error(actual, expected) < BF16_EPS


def test_explain_changes_no_state(cuda):
    def step(q, new, cache):
        cache[:, :, 3:4] = F.dropout(new)
        return F.scaled_dot_product_attention(q, cache, cache)

    q, new, cache = (torch.randn(2, 4, length, 64, dtype=BF16, device=cuda) for length in (1, 1, 64))
    before, generator = cache.clone(), torch.cuda.get_rng_state()

    report = cutlass_ops.explain(step, q, new, cache)

    assert report.rewrites[0].kernel != "reference"
    assert torch.equal(cache, before) and torch.equal(torch.cuda.get_rng_state(), generator)
