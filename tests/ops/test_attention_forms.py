"""Narrower values and a softcap in `attention`, and heads of up to 512 in both attention ops."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.helpers import BF16, FP16, attention_inputs, case_name, check_attention
from tests.prefill import check_prefill, prefill_inputs


@pytest.mark.parametrize(
    "options",
    [
        dict(head_size=192, value_size=128, causal=True),
        dict(head_size=192, value_size=128, causal=True, lengths=[300, 140], page_size=16),
        dict(head_size=88, value_size=40, softcap=1.5, bias=BF16, dtype=BF16, capacity=304),
        dict(softcap=50.0, causal=True, window=100, lengths=[300, 170], dtype=FP16),
    ],
    ids=case_name,
)
def test_prefill(device, options):
    check_prefill(prefill_inputs(device, **options))


@pytest.mark.parametrize("make, check", [(attention_inputs, check_attention), (prefill_inputs, check_prefill)])
def test_wide_heads_are_handed_to_triton(device, make, check, monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_KERNELS", raising=False)
    check(make(device, head_size=512, lengths=[300, 170], causal=True))


def test_narrower_values_have_a_gradient_and_a_softcap_refuses_one():
    inputs = prefill_inputs("cpu", queries=20, capacity=20, head_size=24, value_size=16, kv_heads=4)
    q, k, v = (inputs[name].requires_grad_() for name in "qkv")
    attentions = cutlass_ops.attention, F.scaled_dot_product_attention
    torch.testing.assert_close(*(torch.autograd.grad(attend(q, k, v).sum(), (q, k, v)) for attend in attentions))
    with pytest.raises(RuntimeError, match="softcap"):
        cutlass_ops.attention(q, k, v, softcap=2.0).sum().backward()


def test_packed_sequences_take_a_softcap():
    inputs = prefill_inputs("cpu", queries=40, lengths=[50], capacity=64, page_size=16, causal=True, softcap=0.5)
    packed = cutlass_ops.attention(**inputs, cu_seqlens=torch.tensor([0, 40]))
    torch.testing.assert_close(packed, cutlass_ops.attention(**inputs))
