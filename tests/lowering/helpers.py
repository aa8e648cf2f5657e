"""Small graphs and models, and ways to compile them and to read the result."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch

import cutlass_ops
from cutlass_ops.ops.checks import FLOATS

E4M3 = torch.float8_e4m3fn
BF16 = torch.bfloat16
KERNEL_CALL = "extern_kernels.cutlass_ops_"

# The parts of a Llama's decode step, as `routed` gives them.
BF16_LAYER = [
    ("rms_norm",),
    ("merged_mm", "3 matmuls"),
    ("decode_attention", "repeat_kv", "bool mask"),
    ("mm", "residual"),
    ("rms_norm",),
    ("dual_mm", "silu", "gate"),
    ("mm", "residual"),
]
FP8_LAYER = [
    ("quantize", "norm"),
    ("merged_mm", "3 matmuls", "shared input"),
    ("decode_attention", "repeat_kv", "bool mask"),
    ("quantize",),
    ("scaled_mm", "residual"),
    ("quantize", "norm"),
    ("dual_mm", "shared input", "silu", "gate"),
    ("quantize",),
    ("scaled_mm", "residual"),
]
HEAD = [("rms_norm",), ("mm",)]


def compile_and_run(fn, *args, **compile_options):
    with cutlass_ops.record() as report:
        result = torch.compile(fn, backend="cutlass_ops", fullgraph=True, **compile_options)(*args)
    return result, report


def wrapper_lines(report):
    """The statements that run at each call: no kernel source, no comments."""
    bodies = re.findall(r"^ *def (?:call|partition_\d+)\(.*?\n(.*?)^ +return ", report.code, re.S | re.M)
    assert bodies, report.code
    return [line.strip() for body in bodies for line in body.splitlines() if not line.strip().startswith("#")]


def kernel_calls(report):
    return [line for line in wrapper_lines(report) if line.startswith(KERNEL_CALL)]


def allocations(report):
    """The shape of each buffer that the wrapper allocates, as its source."""
    return re.findall(r"empty_strided_\w+\((\(.*?\)), \(", "\n".join(wrapper_lines(report)))


def only_reason(report):
    """That of the one call, whose backward may be there too."""
    assert not report.rewrites
    (skipped,) = (call for call in report.skipped if not call.op.endswith("_backward"))
    return skipped.reason


def run_python(script, *args, **environment):
    """The output of a script in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def fp8(*shape, dtype=E4M3, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def matmul_inputs(m=8, n=32, k=64, device="cpu"):
    """The arguments of `linear`, with a scale for each row and each column."""
    scale_x, scale_w = (torch.rand(size, 1, device=device) / 4 + 0.25 for size in (m, n))
    return fp8(m, k, device=device), fp8(n, k, device=device), scale_x, scale_w


def linear(x, w, scale_x, scale_w, out_dtype=torch.float32, **options):
    return torch._scaled_mm(x, w.t(), scale_x, scale_w.t(), out_dtype=out_dtype, **options)


def plain_scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    assert scale_result is None
    product = a.double() @ b.double() * scale_a.double() * scale_b.double()
    return (product if bias is None else product + bias.double()).to(out_dtype)


def eager(fn, *args, **kwargs):
    """`fn` uncompiled, its FP8 matmuls in float64: on a CPU, torch 2.11 has none with rowwise scales."""
    with mock.patch("torch._scaled_mm", plain_scaled_mm):
        return fn(*args, **kwargs)


def assert_close_fp32(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_rounded_once(actual, exact):
    """`actual` is the float64 result rounded to its own dtype, give or take the error of fp32 arithmetic."""
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(actual.dtype).eps / 2, atol=1e-5)


def worst_row_error(actual, expected):
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def tiny_model(family="Llama", layers=1, device="cpu", **config):
    import transformers

    sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2, vocab_size=128)
    # Weights larger than the default, so that attention is far from uniform and a wrong mask shows.
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=layers, initializer_range=0.06, eos_token_id=None, **sizes | config
    )
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    # Not in the config: that would zero the token's embedding, and torchao quantizes a row of zeros to NaN.
    model.generation_config.pad_token_id = 0
    return model.to(device, BF16).eval()


def quantize_to_fp8(module):
    """torchao's FP8 inference, one scale a row. It only asks for a GPU because it expects to run on one."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), kernel_preference=KernelPreference.TORCH)
    # torchao changes Inductor's config for the whole process, and so for the tests that follow.
    config.set_inductor_config = False
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        quantize_(module, config)


def left_padded_prompt(lengths, device="cpu"):
    """Random tokens and their attention mask."""
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return (torch.randint(1, 128, mask.shape) * mask).to(device), mask.to(device)


@torch.no_grad()
def decode(model, step, cache, prompt, mask, tokens):
    """The logits `[B, steps, vocabulary]` of feeding `tokens` to `step` one by one, after an eager prefill."""
    used = prompt.shape[1]
    is_static = type(cache).__name__ == "StaticCache"
    mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    eager(model, prompt, attention_mask=mask[:, :used], position_ids=positions[:, :used], past_key_values=cache)
    logits = []
    for index, token in enumerate(tokens.t()):
        output = step(
            token[:, None].clone(memory_format=torch.contiguous_format),
            attention_mask=(mask if is_static else mask[:, : used + index + 1]).clone(),
            position_ids=positions[:, used + index, None].clone(),
            past_key_values=cache,
        )
        logits.append(output.logits.clone())
    return torch.cat(logits, dim=1)


def routed(report):
    """Each call of an op of ours, with what it took over."""
    return [(call.op, *call.folded) for call in report.rewrites]


def why_unfused(report, fusion):
    return " ".join(call.reason for call in report.unfused if call.op == fusion)


def without_codegen():
    """A block in which the graph that our pass leaves is run node by node, and no kernel is compiled."""
    from torch._inductor import compile_fx

    def interpret(module, inputs, **_):
        compile_fx.view_to_reshape(module)
        with torch._inductor.virtualized.V.set_fake_mode(compile_fx.fake_tensor_prop(module, inputs)):
            compile_fx._recursive_post_grad_passes(module, is_inference=not torch.is_grad_enabled())
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    return mock.patch.object(compile_fx, "_compile_fx_inner", interpret)


def run_pass(fn, *args, dynamic=False):
    """As `compile_and_run`, but `without_codegen`."""
    with without_codegen():
        torch.compiler.reset()
        return compile_and_run(fn, *args, dynamic=dynamic)


def in_float64(fn, *args):
    """`fn` uncompiled, with every tensor that is not FP8 widened and no cast that narrows."""
    wide = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype in FLOATS else x, args)
    cast = torch.Tensor.to

    def widening_cast(x, dtype):
        return cast(x, torch.float64 if dtype in FLOATS else dtype)

    def exact_scaled_mm(*operands, out_dtype=None, **options):
        return plain_scaled_mm(*operands, out_dtype=torch.float64, **options)

    with (
        mock.patch("torch._scaled_mm", exact_scaled_mm),
        mock.patch.object(torch.Tensor, "to", widening_cast),
        mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
    ):
        return fn(*wide)


def half(*shape, dtype=BF16):
    """A matrix whose products with others have about the size of its own values."""
    return (torch.randn(shape) / shape[-1] ** 0.25).to(dtype)


def quantize_rows(x, dtype=E4M3):
    """As torchao does it."""
    largest = torch.finfo(dtype).max
    scale = (x.abs().amax(-1, keepdim=True) / largest).float()
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def rms_norm(x, weight, eps=1e-5):
    """As transformers does it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
