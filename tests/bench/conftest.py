"""Runs the harness in this process and on the CPU."""

import threading
from types import SimpleNamespace

import pytest
import torch

from cutlass_ops.bench import harness, kernel_case, model_case
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.suites import host
from cutlass_ops.utils.worker import WorkerError


@pytest.fixture
def log(monkeypatch):
    """What each process was asked. SystemExit plays a crash. Ours takes 10 µs, the floor 8, and all else 20."""
    events, turn = [], threading.Lock()

    class InThisProcess:
        def __init__(self, environment):
            self.environment, self.workload = environment, None

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            pass

        def close(self):
            events.append(SimpleNamespace(what="close", worker=self))

        def call(self, function, *args, timeout=60):
            if timeout <= 0:
                raise WorkerError("no time was left to start it")
            with turn, torch.no_grad():
                events.append(SimpleNamespace(what=function.__name__, worker=self))
                model_case._workload = self.workload
                try:
                    return function(*args)
                except (RuntimeError, SystemExit) as error:
                    raise WorkerError(str(error)) from error
                finally:
                    self.workload, model_case._workload = model_case._workload, None

    def time_interleaved(columns):
        for calls in filter(None, columns.values()):
            calls[-1]()
        return {name: {"ours": 10.0, "read": 8.0}.get(name, 20.0) for name in columns}

    monkeypatch.setattr(harness, "Worker", InThisProcess)
    monkeypatch.setattr(kernel_case, "time_interleaved", time_interleaved)
    monkeypatch.setattr("cutlass_ops.bench.floor.read_calls", lambda nbytes: [])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(model_case, "release_memory", lambda: None)
    for module in (kernel_case, host):
        monkeypatch.setattr(module, "Inputs", lambda *_: Inputs("cpu", lambda nbytes: 2))
    return events
