import pytest
import torch
from torch._inductor import config

import cutlass_ops
from cutlass_ops.lowering import routing


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, request):
    """On a CPU everything that can be routed is, so that the references show what the rewrites mean."""
    monkeypatch.delenv("CUTLASS_OPS_KERNELS", raising=False)
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    if not request.node.get_closest_marker("fused_layer"):  # The others test the graph that those fusions start from.
        monkeypatch.setattr(routing, "fuses_layers", lambda device: False)
    torch.manual_seed(0)
    torch.compiler.reset()
    # On a GPU, Inductor times whether to pad a matmul, so a busy card would change what there is to fuse.
    with config.patch(shape_padding=False):
        yield
    cutlass_ops.disable()
    torch.compiler.reset()


@pytest.fixture
def default_route(monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_ROUTE")
