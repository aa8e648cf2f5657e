"""`dual_mm` against a float64 oracle."""

import pytest
import torch

import cutlass_ops
from tests.card import on_hopper_tensor_cores
from tests.grouped import scratch_bytes
from tests.helpers import ACTIVATIONS, BF16, E4M3, E5M2, FP16, FP32, assert_differs, case_name, restride, same_bits
from tests.layer import BATCHES, FEW_ROWS, MANY_ROWS, VIEWS, K, N, check_dual, dual_inputs, dual_oracle

KINDS = {"bf16": {}, "rowwise": dict(a=E4M3), "blockwise": dict(a=E4M3, scales="block")}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
few_and_many = pytest.mark.parametrize("m", [7, 300])


@pytest.mark.parametrize("m", FEW_ROWS + MANY_ROWS)
@every_kind
def test_matches_float64(device, kind, m):
    inputs = dual_inputs(m, N, K, device, **kind)
    assert same_bits(check_dual(inputs), cutlass_ops.dual_mm(**inputs))


@pytest.mark.parametrize(
    "m, options",
    [
        (7, dict(biases=(None, None))),
        (300, dict(biases=(None, None), a=E4M3, fast_accum=True, integers=True)),
        (7, dict(biases=(BF16, None))),
        (7, dict(biases=(None, BF16))),
        (7, dict(a=FP16, biases=(BF16, FP16), activation="gelu")),
        (7, dict(activation=None, out_dtype=FP32)),
        (7, dict(a=E5M2, b=E4M3, activation="gelu_tanh", out_dtype=FP16)),
        (7, dict(a=E4M3, b=E5M2, activation="relu", fast_accum=True)),
        (7, dict(a=E4M3, scales="tensor")),
        (300, dict(a=E4M3, scales=("row", "tensor", "row"), integers=True)),
    ],
    ids=case_name,
)
def test_each_option(device, m, options):
    inputs = dual_inputs(m, N, K, device, **options)
    assert same_bits(check_dual(inputs), cutlass_ops.dual_mm(**inputs))


def test_a_square_result_keeps_rows_and_columns_apart(device):
    check_dual(dual_inputs(N, N, K, device, a=E4M3))


@pytest.mark.parametrize("m", [8, 304])
@pytest.mark.parametrize("layout", ["row-row-column", "row-column-row", "column-row-row"])
def test_each_operand_has_its_own_layout(device, layout, m):
    check_dual(dual_inputs(m, N, K, device, layout=layout))


@every_kind
@pytest.mark.parametrize("batches", BATCHES, ids=case_name)
def test_batches_broadcast(device, kind, batches):
    inputs = dual_inputs(7, N, K, device, batches=batches, **kind)
    assert same_bits(check_dual(inputs), cutlass_ops.dual_mm(**inputs))


@every_kind
def test_each_weight_has_its_own_batch_stride(device, kind):
    inputs = dual_inputs(129, N, K, device, batches=((3,), (3,), (3,)), **kind)
    inputs["b0"] = restride(inputs["b0"], (K, 1, 3 * K))
    inputs["b1"] = restride(inputs["b1"], (N * K + 4096, 1, K))
    check_dual(inputs)


def test_a_batch_may_share_its_scales_or_have_one_for_each_matrix(device):
    inputs = dual_inputs(7, N, K, device, a=E4M3, batches=((3,), (3,), (3,)), scales=("matrix", "row", "matrix"))
    check_dual(inputs | dict(scale_b0=inputs["scale_b0"][0], bias1=inputs["bias1"][0, 0]))


@few_and_many
@every_kind
@pytest.mark.parametrize("side", [0, 1])
def test_one_column_serves_all(device, side, kind, m):
    inputs = dual_inputs(m, N, K, device, widths=(N, 1) if side else (1, N), **kind)
    assert same_bits(check_dual(inputs), cutlass_ops.dual_mm(**inputs))
    for name in inputs.keys() & {f"b{side}", f"scale_b{side}", f"bias{side}"}:
        width = 3 if name.startswith("scale") and "scales" in kind else N
        inputs[name] = inputs[name].expand(*inputs[name].shape[:-1], width)
    check_dual(inputs)


def test_one_column_for_each_matrix_with_a_bias_for_every_column(device):
    inputs = dual_inputs(7, N, K, device, batches=((3,), (), (3,)), widths=(N, 1))
    check_dual(inputs | dict(bias1=-inputs["bias0"]))


@every_kind
def test_the_sides_may_be_the_halves_of_one_weight(device, kind):
    inputs = dual_inputs(7, N, K, device, **kind)
    whole = torch.cat([inputs[name].T.float() for name in ("b0", "b1")]).to(inputs["a"].dtype).T
    check_dual(inputs | dict(b0=whole[:, :N], b1=whole[:, N:]))


@every_kind
@pytest.mark.parametrize(
    "shape", [(7, 1, 1), (7, 129, 1368), (7, 131, 77), (300, 35, 203), (7, 64, 8192)], ids=case_name
)
def test_odd_sizes(device, shape, kind):
    check_dual(dual_inputs(*shape, device, **kind))


@every_kind
@pytest.mark.parametrize("g, m, n, k", [(2, 0, N, K), (2, 7, 0, K), (2, 7, N, 0), (0, 7, N, K)])
def test_zero_sizes(device, g, m, n, k, kind):
    inputs = dual_inputs(m, n, k, device, batches=((g,), (), (g,)), **kind)
    assert same_bits(check_dual(inputs), cutlass_ops.dual_mm(**inputs))


@few_and_many
@every_kind
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, kind, m):
    check_dual(view(dual_inputs(m, N, K, device, **kind)))


@few_and_many
@pytest.mark.parametrize("where", [dict(out_padding=16), dict(out_padding=1), dict(out_offset=1)], ids=case_name)
def test_the_output_may_be_a_view(device, where, m):
    check_dual(dual_inputs(m, N, K, device), **where)


@pytest.mark.parametrize("scales", ["row", "tensor", "block"])
@pytest.mark.parametrize("name", ["a", "b0", "b1", "scale_a", "scale_b0", "scale_b1", "bias0", "bias1"])
def test_each_tensor_changes_the_result(device, name, scales):
    inputs, other = (dual_inputs(7, N, K, device, a=E4M3, scales=scales, integers=True, seed=seed) for seed in (0, 1))
    assert_differs(check_dual(inputs | {name: other[name]}), dual_oracle(**inputs))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_each_activation_changes_the_result(activation):
    inputs = dual_inputs(7, N, K, "cpu", a=FP16)
    out = check_dual(inputs | dict(activation=activation))
    for other in {None, *ACTIVATIONS} - {activation}:
        assert_differs(out, dual_oracle(**inputs, activation=other))


def test_neither_side_is_rounded(device):
    """The first overflows fp16, and the product does not."""
    a = torch.full((7, 16), 2.0**4, dtype=FP16, device=device)
    large, small = (torch.full((N, 16), value, dtype=FP16, device=device).T for value in (2.0**8, 2.0**-14))
    zeros = torch.zeros(N, device=device)
    assert (cutlass_ops.dual_mm(a, large, small, bias0=zeros, bias1=zeros, activation="gelu") == 2.0**10).all()


@pytest.mark.gpu
@on_hopper_tensor_cores
def test_small_terms_survive_unless_accumulation_is_fast(cuda):
    operand = torch.ones(N, 16384, device=cuda)
    operand[:, 0] = 256
    operand, one = operand.to(E4M3), torch.ones((), device=cuda)
    scales = dict(scale_a=one, scale_b0=one, scale_b1=one, activation=None, out_dtype=FP32)
    exact, fast = (
        cutlass_ops.dual_mm(operand[:7], operand.T, operand.T, **scales, fast_accum=flag).sqrt()
        for flag in (False, True)
    )
    assert (exact - 81919).abs().max() <= 128.1
    assert (fast - 81919).abs().min() > 128.1


@pytest.mark.gpu
@pytest.mark.parametrize("batches", [((16,), (), ()), ((16,), (16,), ()), ((4, 4), (4, 1), (4,))], ids=case_name)
def test_a_broadcast_weight_is_not_copied(cuda, batches):
    inputs = dual_inputs(7, 2048, K, cuda, batches=batches)
    assert scratch_bytes(lambda: cutlass_ops.dual_mm(**inputs)) < 4 * 2048 * K * BF16.itemsize
