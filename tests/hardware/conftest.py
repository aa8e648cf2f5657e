"""Mocked machines. No test here reads the real cache folder, driver or card."""

from types import SimpleNamespace

import pytest
import torch

from cutlass_ops.cli.doctor import report
from cutlass_ops.kernels.runtime import dispatch, machine
from cutlass_ops.kernels.runtime.target import Target, named_target


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Its `cards` are cuda:0, cuda:1 and so on, and `missing` has the modules that are not installed."""
    host = SimpleNamespace(cards=[], missing=set(), cuda=(13, 0), release="580.1")

    def plug(*archs):
        host.cards = [Target(arch, 40, "Tesla T4") if arch == "sm75" else named_target(arch) for arch in archs]
        return host.cards[0]

    host.plug = plug
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CUTLASS_OPS_KERNELS", "CUTLASS_OPS_ROUTE", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "is_installed", lambda module: module not in host.missing)
    monkeypatch.setattr(machine, "driver_cuda", lambda: host.cuda)
    monkeypatch.setattr(machine, "driver", lambda: host.cuda and f"{host.release} (CUDA {machine.dotted(host.cuda)})")
    monkeypatch.setattr(dispatch, "target_of", lambda at: host.cards[at.index] if at.type == "cuda" else None)
    monkeypatch.setattr(report, "cards", lambda: {card: index for index, card in enumerate(host.cards)})
    dispatch.forget()
    yield host
    dispatch.forget()
    torch.compiler.reset()
