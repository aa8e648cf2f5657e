import pytest
import torch


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on the references, and again on our kernels."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    monkeypatch.delenv("CUTLASS_OPS_KERNELS", raising=False)
    return "cpu"


@pytest.fixture
def cuda(monkeypatch):
    """The GPU, with our kernels forced so that no test passes on a reference. Mark its tests `gpu`."""
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "cute")
    yield "cuda"
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > 2**30:  # Many test processes share the card.
        torch.cuda.empty_cache()
