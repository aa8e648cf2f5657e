"""The schedule of a last, partial wave."""

import pytest

from cutlass_ops.kernels.gemm import tail
from tests.kernels.dry_run import launches_on
from tests.property.families import call_of


@pytest.mark.parametrize("steps", [1, 9, 32, 148])
def test_the_owner_keeps_some_of_k_and_the_workspace_is_bounded(steps):
    for tiles in range(1, 300):
        clusters, shared, taken = tail.schedule(tiles, steps, 66, handover=3)

        assert shared.first + shared.tiles == tiles and clusters <= 66
        assert taken <= tail.schedule(tiles, steps, 66, handover=None).steps
        if shared.tiles:
            assert shared.first % clusters == 0 and shared.tiles < clusters
            assert 0 < shared.pieces * shared.steps < steps and shared.tiles * shared.pieces <= 2 * 66


def test_a_long_k_is_shared_and_a_short_one_is_not():
    assert tail.schedule(168, 148, 66, handover=3).steps < 0.91 * 3 * 148
    assert not tail.schedule(60, 140, 66, handover=3).tail.tiles
    assert tail.schedule(168, 8, 66, handover=3) == (56, tail.Tail(168), 24)


def test_the_sanitizers_get_a_shared_wave_and_split_keys():
    with launches_on() as launches:
        call_of("scaled_mm-shared-tail", "cpu")()
        call_of("attention-split-keys", "cpu")()

    matmul, attention = (launch.arguments for launch in launches)
    assert matmul[3].tiles and attention.pack_bits and attention.attention.work.splits > 1
