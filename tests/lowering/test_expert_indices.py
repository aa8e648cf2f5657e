"""An index that a rewrite takes over fails when it is out of range, as it does in stock."""

import subprocess
import sys

import pytest
import torch

import cutlass_ops
from tests.lowering.expert_helpers import (
    G,
    K,
    N,
    assert_near,
    batched_experts,
    exact,
    layer_inputs,
    operands,
    randn,
    rewrite_and_run,
    sort_pairs,
    sorted_experts,
    with_router,
)


def by_expert(index):
    return (lambda x, weights, ids: torch.bmm(x[:, None], weights[ids])), randn(16, K), randn(G, K, N), index


def by_token_in_a_bmm(index):
    def layer(x, weights, ids, index):
        return torch.bmm(x[index][:, None], weights[ids.clamp(0, G - 1)])

    return layer, randn(G, K), randn(G, K, N), torch.arange(16) % G, index


def by_token(index):
    return (lambda x, b, offs, index: torch._grouped_mm(x[index], b, offs)), randn(G, K), *operands()[1:], index


def by_bias(index):
    def layer(a, b, bias, ids):
        sorted_ids, _, offs = sort_pairs(ids.clamp(min=0), G)
        return torch._grouped_mm(a, b, offs) + bias[sorted_ids]

    return layer, *operands()[:2], randn(G, N), index


@pytest.mark.parametrize("lookup", [by_expert, by_token_in_a_bmm, by_token, by_bias])
def test_an_index_past_the_end_raises(lookup):
    index = torch.arange(16) % (2 * G) - G
    layer, *args = lookup(index)
    result, report = rewrite_and_run(layer, *args)
    assert [call.op for call in report.rewrites] == ["grouped_mm"]
    assert_near(result, exact(layer, *args), roundings=2)

    index[3] = G
    with pytest.raises(IndexError):
        rewrite_and_run(layer, *args)


@pytest.mark.parametrize("experts", [sorted_experts, batched_experts])
def test_ids_from_a_router_need_no_check(experts):
    _, report = rewrite_and_run(with_router(experts), *layer_inputs())

    assert "aten.index.Tensor(iota" not in report.after


def test_the_check_is_in_the_kernel_that_sorts():
    report = cutlass_ops.explain(*by_expert(torch.arange(16) % G), target="sm90")

    kernels = report.code.split("@triton.jit")[1:]
    assert len(kernels) == 2 and "tl.device_assert" in kernels[0]


@pytest.mark.gpu
def test_an_expert_id_past_the_end_asserts_on_the_device(cuda):
    script = """
import torch, cutlass_ops
weights, x = torch.randn(4, 256, 256, device="cuda").bfloat16(), torch.randn(3, 256, device="cuda").bfloat16()
experts = torch.compile(lambda ids: torch.bmm(x[:, None], weights[ids]), backend="cutlass_ops")
with cutlass_ops.record() as report:
    experts(torch.tensor([0, 3, -1], device="cuda")).cpu()
print(report.rewrites[0].op, flush=True)
experts(torch.tensor([0, 4, 1], device="cuda")).cpu()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)

    assert "grouped_mm" in done.stdout and done.returncode and "device-side assert" in done.stderr
