"""Long SDPA on the real kernel: what CPU tensors cannot show."""

import itertools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_ops
from tests.lowering.helpers import BF16, compile_and_run, routed, worst_row_error
from tests.lowering.sdpa_helpers import in_float64, inputs, random_mask, repeat_kv, sdpa

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("backend", "form", "folded", "length"),
    [
        (SDPBackend.CUDNN_ATTENTION, "cudnn", "bool mask", 301),
        (SDPBackend.CUDNN_ATTENTION, "cudnn", "is_causal", 301),
        (SDPBackend.EFFICIENT_ATTENTION, "efficient", "bool mask", 301),
        (SDPBackend.FLASH_ATTENTION, "flash", "is_causal", 150),
    ],
    ids=["cudnn with a mask", "cudnn causal", "efficient with a mask", "flash causal"],
)
def test_each_form_of_sdpa(cuda, backend, form, folded, length):
    def attend(q, k, v, mask):
        options = {"attn_mask": mask} if folded == "bool mask" else {"is_causal": True}
        return sdpa(q.transpose(1, 2), repeat_kv(k, 3), repeat_kv(v, 3), scale=0.1, **options)

    q, k, v = inputs(kv_heads=2, queries=150, length=length, head_size=128, device=cuda)
    args = (q.transpose(1, 2).contiguous(), k, v, random_mask(2, 1, 150, length).to(cuda))

    with sdpa_kernel(backend):
        result, report = compile_and_run(attend, *args)

    assert form in report.rewrites[0].replaces
    assert routed(report) == [("attention", "repeat_kv", folded)]
    assert worst_row_error(result, in_float64(attend, *args)) < torch.finfo(BF16).eps


@pytest.mark.parametrize("function", [sdpa, cutlass_ops.attention], ids=["sdpa", "by hand"])
def test_dropout_under_cuda_graphs(cuda, function):
    q, k, _ = inputs(queries=150, length=128, head_size=128, device=cuda)
    args = (q.zero_(), k, torch.eye(128, dtype=BF16, device=cuda).repeat(2, 6, 1, 1))  # The output is the weights.

    counters.clear()
    compiled = torch.compile(lambda *qkv: function(*qkv, dropout_p=0.25), backend="cutlass_ops", mode="reduce-overhead")
    with cutlass_ops.record() as report:
        results = [compiled(*args).clone() for _ in range(4)]  # It is warmed up, captured, then replayed.
    for _ in range(2):
        torch.manual_seed(5)
        results.append(compiled(*args).clone())

    assert [call.op for call in report.rewrites] == ["attention"]
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert [torch.equal(*pair) for pair in itertools.pairwise(results)] == [False] * 4 + [True]
    assert (results[3] == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
