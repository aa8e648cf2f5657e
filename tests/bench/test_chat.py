"""The `chat` suite's measurements, on a tiny model on the CPU."""

from unittest import mock

from cutlass_ops.bench.cases import OURS
from cutlass_ops.bench.profiling import Launch
from cutlass_ops.bench.suites import chat


def test_a_chat_gives_every_figure_that_a_target_reads(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    monkeypatch.setattr("cutlass_ops.lowering.capturable.backend", lambda module, _: module)
    monkeypatch.setattr(chat, "REQUESTS", ((1, 20), (2, 5)))
    config = chat._sizes("llama", 1, 32, 32, (2, 2, 16), 64)
    monkeypatch.setattr(chat.Chat, "session", lambda _: chat.Session(config, False, "cpu"))
    monkeypatch.setattr(chat.Session, "peak_mib", mock.Mock(side_effect=[100.0, 110.0]))
    launches = [[Launch(10 * index, 8, "kernel") for index in range(count)] for count in (5, 5 + 2 * 16)]
    monkeypatch.setattr(chat.profiling, "gpu_launches", mock.Mock(side_effect=launches))

    result = chat.Chat("llama_1b").run()
    assert {target.figure for target in chat.SUITE.targets} <= set(result.figures)
    assert result.figures["GPU_us"][OURS] == 16 and result.ratio(figure="peak_MiB") == 1.1
