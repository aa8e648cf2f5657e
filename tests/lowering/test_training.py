"""torchao's FP8 training recipes: whole forward and backward graphs against eager mode, row by row."""

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import cutlass_ops
from tests.lowering.helpers import BF16, eager, tiny_model, worst_row_error

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]


def converted(model, recipe):
    config = Float8LinearConfig.from_recipe_name(recipe)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda layer, name: name != "lm_head")


def one_linear(recipe, device, rows, width):
    """Its output's gradient is a product that Inductor never stores, and whose `amax` is no bf16 number."""
    model = converted(torch.nn.Sequential(torch.nn.Linear(64, width, bias=False)).to(device, BF16), recipe)

    def varied(columns):  # Each row and column has a size of its own, so that a scale on the wrong axis shows.
        return (torch.randn(rows, columns) * (torch.rand(rows, 1) + 0.2) * (torch.rand(columns) + 0.2)).to(device, BF16)

    x, g, h = varied(64).requires_grad_(), varied(width), varied(width)

    def forward():
        result = model(x)
        return result.detach(), (result * g * h).float().sum()

    return forward, [x, model[0].weight]


def llama(recipe, device):
    model = converted(tiny_model(device=device, head_dim=128, num_attention_heads=2, num_key_value_heads=1), recipe)
    tokens = torch.randint(128, (2, 256), device=device)

    def forward():
        output = model(tokens, labels=tokens, use_cache=False)
        return output.logits.detach(), output.loss

    return forward, [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]


def results(forward, leaves):
    output, loss = forward()
    return output, *torch.autograd.grad(loss, leaves)


def both_ways(forward, leaves, check=False):
    """Pairs of our result and eager mode's, and the report."""
    with cutlass_ops.record(check=check) as report:
        ours = results(torch.compile(forward, backend="cutlass_ops", fullgraph=True), leaves)
    expected = results(forward, leaves) if ours[0].is_cuda else eager(results, forward, leaves)
    return list(zip(ours, expected, strict=True)), report


def assert_no_row_is_rescaled(pairs):
    for ours, expected in pairs:
        ratios = ours.float().norm(dim=-1) / expected.float().norm(dim=-1)
        wrong = ratios[(ratios - 1).abs() > 0.3]
        assert not len(wrong), f"{len(wrong)} of {ratios.numel()} rows, by factors of {wrong[:8].tolist()}"


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_linear(recipe, device):
    pairs, report = both_ways(*one_linear(recipe, device, *((64, 64) if device == "cpu" else (512, 4096))))

    assert (report.graphs, len(report.rewrites), report.skipped) == (2, 3, [])
    if recipe == "rowwise":
        assert [call.folded for call in report.rewrites[1:]] == [("row scale", "column scale")] * 2
    # A rounding that falls the other way moves an FP8 value by a step of 2**-3 of its size, or e5m2's 2**-2.
    assert max(worst_row_error(*pair) for pair in pairs) < 2**-4


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_llama(recipe, cuda):
    pairs, report = both_ways(*llama(recipe, cuda))

    assert sum(call.op == "scaled_mm" for call in report.rewrites) >= 7
    assert_no_row_is_rescaled(pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_check_mode_accepts_a_llama(recipe, cuda, caplog):
    _, report = both_ways(*llama(recipe, cuda), check=True)

    assert report.checked and all(check.runs for check in report.checked)
    assert "is not checked" not in caplog.text
