"""The int8, blockwise and weight-only rewrites on the real kernels. Each test takes one kernel of ours."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import BF16, compile_and_run, routed, worst_row_error
from tests.lowering.quantized_helpers import (
    BF16_EPS,
    ONE_BY_128,
    SQUARE_128,
    block_inputs,
    exact_block_linear,
    quantized,
    relu_layer,
)

pytestmark = pytest.mark.gpu


def test_torchao_int8_with_a_zero_point(cuda):
    layer = quantized(relu_layer(), "dynamic", asymmetric=True, device=cuda)
    # Each row is integers that span the 255 steps, so no rounding of the scale can change the quantization.
    x = torch.randint(-55, 201, (2, 3, 256), device=cuda).to(BF16)
    x[..., 0], x[..., 1] = -55, 200

    result, report = compile_and_run(layer, x)

    assert routed(report) == [("scaled_mm", "row scale", "zero point", "column scale", "bias", "relu")]
    weight = layer[0].weight.dequantize(torch.float32).double()
    assert worst_row_error(result, (x.double() @ weight.t() + layer[0].bias).relu()) < BF16_EPS


def test_blockwise_v2_reads_its_padded_scales_as_torch_does(cuda):
    def layer(x, w, scale_x, scale_w):
        return torch.ops.aten._scaled_mm_v2(
            x, w.t(), [scale_x], [ONE_BY_128], [], [scale_w], [SQUARE_128], [], None, BF16
        )

    x, w, scale_x, scale_w = block_inputs(m=16, device=cuda)
    args = x, w, scale_x, F.pad(scale_w, (0, 2), value=1).t()

    result, report = compile_and_run(layer, *args)

    assert routed(report) == [("scaled_mm",)]
    exact = exact_block_linear(x, w, scale_x, scale_w)
    assert worst_row_error(result, exact) < BF16_EPS
    if tuple(map(int, torch.version.cuda.split("."))) >= (12, 9):  # Earlier cuBLAS has no blockwise scales.
        assert worst_row_error(layer(*args), exact) < BF16_EPS


@pytest.mark.parametrize(("granularity", "tokens"), [("row", 1), ("tensor", 6), (64, 6)])
def test_torchao_weight_only(cuda, granularity, tokens):
    layer = quantized(relu_layer(), "weight only", granularity, device=cuda)
    x = torch.randn(1, tokens, 256, dtype=BF16, device=cuda)

    result, report = compile_and_run(layer, x, options={"coordinate_descent_tuning": tokens == 1})

    assert [(call.op, *call.folded[-2:]) for call in report.rewrites] == [("mixed_mm", "bias", "relu")]
    weight = layer[0].weight.dequantize(torch.float32).double()
    assert worst_row_error(result, (x.double() @ weight.t() + layer[0].bias).relu()) < BF16_EPS


def test_mixed_linear_in_a_cuda_graph(cuda):
    layer = cutlass_ops.MixedLinear.from_linear(torch.nn.Linear(256, 128, bias=False, dtype=BF16, device=cuda))

    compiled = torch.compile(layer, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True)
    for _ in range(3):  # warmed up, captured, replayed
        x = torch.randn(6, 256, dtype=BF16, device=cuda)
        assert torch.equal(compiled(x), layer(x))
