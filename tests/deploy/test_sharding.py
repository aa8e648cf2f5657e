"""Tensor parallelism, on gloo ranks."""

import re
from pathlib import Path

import pytest
import torch

from cutlass_ops.kernels.runtime.table import FUSED_OPS
from cutlass_ops.ops.sharding.rules import RULES
from tests.deploy import sharded_checks as checks
from tests.deploy.calls import CALLS
from tests.deploy.ranks import on_ranks, torchrun

WITHOUT_RULE = "grouped_mixed_mm", "gated_delta_step", "latent_attention"  # as docs/deploy.md says


def test_every_op_has_a_rule():
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("cutlass_ops::")}
    public = {name for name in names if not name.startswith("_")}  # The pass adds others, to graphs of local tensors.
    assert public - set(FUSED_OPS) - {"fused_mixed_mm"} - set(WITHOUT_RULE) <= set(RULES) <= names


def test_any_sharded_input_gives_the_whole_result():
    on_ranks(checks.for_each, checks.check_every_sharding, list(CALLS))


def test_two_dimensions_of_a_mesh_split_one_axis_or_two():
    on_ranks(checks.for_each, checks.check_every_sharding, ["mm-wide"], shape=(2, 2))


def test_strided_shares_are_not_taken_for_stretches():
    on_ranks(checks.check_strided_shares, shape=(2, 2))


def test_the_usual_splits_move_nothing():
    on_ranks(checks.for_each, checks.check_nothing_moves, list(CALLS))


def test_gradients():
    on_ranks(checks.for_each, checks.check_gradients, checks.WITH_GRADIENTS)


@pytest.mark.parametrize(
    "check",
    [
        checks.check_a_partial_input_is_summed_first,
        checks.check_a_gathered_weight_is_told_once,
        checks.check_a_packed_layer,
        checks.check_refusals,
        checks.check_compiled,
    ],
    ids=lambda check: check.__name__.removeprefix("check_"),
)
def test_on_two_ranks(check):
    on_ranks(check)


def test_each_ranks_local_calls_are_rewritten_and_their_kernel_is_compiled_once(tmp_path):
    on_ranks(checks.check_local_calls_are_rewritten, tmp_path)


def test_the_example(tmp_path):
    output = torchrun(Path(__file__).parents[2] / "examples/tensor_parallel.py", tmp_path)

    assert "5 routed, 0 left to stock" in output
    assert re.search(r"decode_attention .* q\[4, 8, 1, 64\] k\[4, 4, 1024, 64\]", output), output
    assert "Matches the whole layer on every rank" in output
