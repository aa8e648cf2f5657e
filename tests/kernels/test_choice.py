from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.gemm.cute.spec import Problem, Variant
from cutlass_ops.kernels.sm90.decode.config import DecodeSpec, unit_rows
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig
from cutlass_ops.kernels.sm90.gemm.heuristics import all_configs, all_packed_configs, choose, choose_packed, specify
from tests.kernels.cases import BF16, E4M3

SIZES = st.integers(1, 300) | st.integers(1, 100_000)
KNOWN = {promote: all_configs(promote) for promote in (False, True)}


@given(SIZES, SIZES, SIZES, st.booleans(), st.sampled_from([1, 16, 78, 114, 132]))
def test_only_tested_configs_are_chosen(m, n, k, promote, sm_count):
    assert choose(sm_count, Problem(m, n, k, promote)) in KNOWN[promote]


@pytest.mark.parametrize(("n", "split_k"), [(1024, 4), (4096, 2), (8192, 1)])
def test_few_tokens_split_k_until_the_chip_is_full(n, split_k):
    config = choose(132, Problem(13, n, 4096, False))

    assert (config.swap, config.tile_m, config.split_k) == (True, 16, split_k)


@pytest.mark.parametrize(("n", "k", "split_k"), [(2560, 9728, 8), (6144, 4096, 3), (3072, 2048, 4), (28672, 4096, 1)])
def test_the_fewest_tokens_spread_small_ctas_over_all_sms(n, k, split_k):
    assert choose(132, Problem(1, n, 2 * k, False)).split_k == split_k


@given(SIZES, SIZES, SIZES)
def test_only_tested_configs_are_chosen_for_packed_weights(m, n, k):
    """The hint for the L2 is no other code."""
    known = {replace(config, read_once=False) for config in all_packed_configs()}

    assert replace(choose_packed(132, m, n, k), read_once=False) in known


def test_a_config_that_exceeds_shared_memory_is_refused_when_it_is_made():
    GemmConfig(128, 256, stages=4)
    with pytest.raises(ValueError, match=r"needs 248\d+ bytes of shared memory, and a CTA has 232448"):
        GemmConfig(128, 256, stages=5)
    with pytest.raises(ValueError, match="bytes of shared memory"):
        DecodeSpec(Features(BF16, BF16, 256), rows=8, stages=4)


def test_a_config_that_exceeds_the_registers_is_refused():
    with pytest.raises(ValueError, match="accumulators exceed the registers"):
        GemmConfig(256, 256, stages=2)
    with pytest.raises(ValueError, match="with promotion"):
        specify(Variant.usual(E4M3, promote=True), GemmConfig(128, 256, stages=4))


@pytest.mark.parametrize(("rows", "head_size", "unit"), [(1, 128, 8), (9, 64, 16), (112, 128, 128), (112, 256, 64)])
def test_a_unit_holds_a_kv_heads_rows_if_registers_allow(rows, head_size, unit):
    assert unit_rows(rows, head_size) == unit
