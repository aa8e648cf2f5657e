"""All the readers of a 16-bit value see one number, however a rewrite makes Inductor group them into kernels."""

import re

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.expert_helpers import batched_experts, layer_inputs
from tests.lowering.helpers import BF16, E4M3, compile_and_run, half, quantize_rows, run_pass

ROUNDED = "cutlass_ops._rounded"


def test_a_step_function_agrees_with_the_value_that_is_returned(device):
    def layer(x, w, g, h):
        product, total = g * h, (g.float() * 40).sum(-1).to(BF16)
        return x @ w.t(), product, product.floor(), total, total.floor()

    args = [half(8, 64), half(32, 64), *(torch.randn(2, 512, 64) * 8).to(BF16)]

    (_, product, its_floor, total, totals_floor), _ = compile_and_run(layer, *(x.to(device) for x in args))

    assert torch.equal(product.floor(), its_floor) and torch.equal(total.floor(), totals_floor)


def weight_gradient(g, h, x):
    """As torchao's rowwise recipe computes it: the scales are powers of two, and are divided out afterwards."""

    def cast(tensor):
        scale = (448 / tensor.abs().amax(0, keepdim=True).double().clamp(min=1e-12)).float().log2().floor().exp2()
        return (tensor.float() * scale).clamp(-448, 448).to(E4M3).t().contiguous(), scale

    (a, scale_a), (b, scale_b), one = cast(g * h), cast(x), torch.ones((), device=x.device)
    return torch._scaled_mm(a, b.t(), one, one, out_dtype=BF16) * (scale_a.t().reciprocal() * scale_b.reciprocal())


def test_a_folded_scale_and_its_cast_come_from_one_amax():
    report = cutlass_ops.explain(weight_gradient, half(512, 256), half(512, 256), half(512, 64), target="sm90")

    assert report.rewrites[0].folded == ("row scale", "column scale")
    assert f"{ROUNDED}.default(mul)" in report.after
    assert ".to(tl.bfloat16)" in report.code


def test_the_routers_sort_sees_the_scores_that_topk_would():
    """Scores that differ only past the last bit of bf16 are a tie, which the first expert wins."""

    def layer(x, gate_up, down, scores):
        weights, ids = scores.to(BF16).sigmoid().topk(2)
        return batched_experts(x, gate_up, down, weights, ids)

    report = cutlass_ops.explain(layer, *layer_inputs(), target="sm90")

    assert re.search(r"aten\.sort\.stable\(_rounded", report.after)


def test_copies_that_share_a_matmuls_input_round_alike():
    def layer(x, w, scale_w):
        first, second = (quantize_rows((x * 3).sin()) for _ in range(2))
        products = [torch._scaled_mm(q, w.t(), scale, scale_w, out_dtype=BF16) for q, scale in (first, second)]
        return products[0] * products[1], second[1]

    _, report = run_pass(layer, half(8, 64), half(32, 64).to(E4M3), torch.ones(1, 32))

    assert "shared input" in report.rewrites[0].folded
    assert len(re.findall(rf"{ROUNDED}\.default\(sin", report.after)) == 2


def test_roundings_do_not_make_inductor_store_a_value():
    def layer(x, w):
        y = x
        for _ in range(12):  # With two more ops in each step, it would.
            y = y.sin() * y
        return x @ w, y

    report = cutlass_ops.explain(layer, half(16, 16), half(16, 16), target="sm90")

    assert report.after.count(f"{ROUNDED}.default") == 11 and report.code.count(".to(tl.bfloat16)") >= 11
    assert report.code.count("tl.store(") == 1


UNTOUCHED = {
    "no rewrite": lambda x, w: ((y := x.sin()).cos(), y.exp()),
    "one reader": lambda x, w: (x @ w).sin().cos(),
    "read from memory by all": lambda x, w: ((y := x.sin()) @ w, y),
    "an input's own numbers": lambda x, w: (x @ w, (y := x.abs().amax(-1)).sin(), y.cos()),
    "fp32": lambda x, w: ((y := F.linear(x, w).float().sin()).cos(), y.exp()),
}


@pytest.mark.parametrize("name", UNTOUCHED)
def test_nothing_is_added_where_the_readers_agree_anyway(name):
    _, report = run_pass(UNTOUCHED[name], half(16, 16), half(16, 16))

    assert ROUNDED not in report.after
