"""Candidates compile in other processes."""

from cutlass_ops.kernels.runtime import compiler, table
from cutlass_ops.tuning import compiling
from cutlass_ops.utils import pool
from tests.hardware.stand_ins import BrokenSpec


def test_what_compiles_reaches_the_cache_and_a_failure_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "default_processes", lambda most: 2)
    first, second, *_ = table.HOPPER.specs("rms_norm", "sm90")
    assert not compiler.is_built(first)

    compiling.in_parallel([BrokenSpec(), first, second, None, 4])

    assert [compiler.is_built(spec) for spec in (BrokenSpec(), first, second)] == [False, True, True]
