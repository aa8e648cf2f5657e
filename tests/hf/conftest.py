import logging

import pytest

from cutlass_ops.lowering import capturable


@pytest.fixture
def traced(device, monkeypatch, caplog):
    """The graphs that `generate()` has compiled. A CPU runs them op by op, since Inductor takes it 10 s for each."""
    graphs, backend = [], capturable.backend

    def note(module, inputs):
        graphs.append(module)
        return backend(module, inputs) if device == "cuda" else module

    monkeypatch.setattr(capturable, "backend", note)
    if device == "cpu":
        monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    caplog.set_level(logging.WARNING, "cutlass_ops")
    return graphs


@pytest.fixture
def untraced(monkeypatch):
    """`optimize` takes its whole path on a CPU too, but does not trace the passes."""
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    monkeypatch.setattr("cutlass_ops.hf.generation.engine.Engine.why_not_compiled", lambda *_: None)
