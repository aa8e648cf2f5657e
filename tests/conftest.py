import collections

import pytest
import torch

from cutlass_ops.kernels.runtime import plan, table, tuned, tuning_file
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from tests.card import CARD, FAMILY, IS_SUPPORTED, RUNS_HOPPER_KERNELS


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hopper") and not RUNS_HOPPER_KERNELS:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU and its CuTe kernels"))
        elif item.get_closest_marker("gpu") and not IS_SUPPORTED:
            item.add_marker(pytest.mark.skip(reason=f"needs a supported GPU ({table.OLDEST_ARCH} or newer)"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Forced on Blackwell, the CuTe family refuses the ops and the forms that it lacks."""
    try:
        return (yield)
    except UnsupportedError as error:
        if item.get_closest_marker("gpu") and FAMILY == "cute" and table.BLACKWELL.serves(CARD.arch):
            pytest.skip(f"needs a Hopper GPU or the Triton kernels: {error}")
        raise


@pytest.fixture(scope="session", autouse=True)
def family_is_for_the_gpu_alone():
    """Inputs and oracles on the CPU run on the references, whichever family is under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUTLASS_OPS_KERNELS", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_tuning_results_of_the_users(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning_file, "folder", lambda: folder)
        tuned.forget()
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on the references, and again on our kernels."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    monkeypatch.delenv("CUTLASS_OPS_KERNELS", raising=False)
    return "cpu"


@pytest.fixture
def cuda(monkeypatch):
    """The GPU, with our kernels forced so that no test passes on a reference. Mark its tests `gpu`.

    They are those that CUTLASS_OPS_KERNELS named at start-up, by default the card's best.
    """
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", FAMILY)
    plan.forget()
    yield "cuda"
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > 2**30:  # Many test processes share the card.
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    """How much tests/property ran, in all processes together."""
    counts = collections.Counter()
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        counts.update(dict(value for name, value in getattr(report, "user_properties", ()) if name == "cases_run"))
    for what, count in counts.items():
        terminalreporter.write_line(f"property tests: {count} {what}")
