"""The `chat` suite, on tiny models on the CPU, with its processes' work done in this one."""

import itertools
from contextlib import nullcontext
from unittest import mock

from cutlass_ops.bench import report
from cutlass_ops.bench.cases import OURS
from cutlass_ops.bench.harness import Harness, Options
from cutlass_ops.bench.profiling import Launch
from cutlass_ops.bench.suites import chat
from cutlass_ops.utils.worker import WorkerError


class Here(nullcontext):
    def __init__(self, environment):
        super().__init__(self)
        self.environment = environment

    def call(self, function, timeout):
        return function()

    def close(self):
        pass


def test_a_chat_gives_every_figure_that_a_target_reads(monkeypatch, capsys):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    monkeypatch.setattr("cutlass_ops.lowering.capturable.backend", lambda module, _: module)
    monkeypatch.setattr("cutlass_ops.bench.harness.Worker", Here)
    tiny = chat._sizes("llama", 1, 32, 32, (2, 2, 16), 64)
    shared = chat.Session(tiny, False, "cpu")
    launches = [[Launch(10 * index, 8, "kernel") for index in range(count)] for count in (5, 5 + 2 * 16)]

    def session(case):
        if case.model == "qwen3_4b":
            raise WorkerError("out of memory")
        return shared

    for owner, name, value in [
        (chat, "REQUESTS", ((1, 20), (2, 5))),
        (chat, "MIXED_REQUESTS", 4),
        (chat, "_sessions", []),
        (chat, "_import_libraries", lambda: None),
        (chat.Chat, "session", session),
        (chat.Session, "peak_mib", mock.Mock(side_effect=itertools.cycle([100.0, 110.0]))),
        (chat.profiling, "gpu_launches", mock.Mock(side_effect=itertools.cycle(launches))),
        (chat.torch.cuda, "memory_reserved", mock.Mock(side_effect=[x << 20 for x in (1, 3, 2, 8)])),
    ]:
        monkeypatch.setattr(owner, name, value)

    small, broken, llama, deep = map(chat.Chat, ("llama_1b", "qwen3_4b", "llama_8b_fp8", "llama_8b_fp8_80_layers"))
    with Harness(Options(jobs=1)) as harness:
        results = {result.case: result for result in harness.run([small, broken, llama, deep], lambda _: None)}
        cold, warm, deeper = (
            harness.shared[key].environment for key in ((llama, "cold"), (llama, "warm"), (deep, "cold"))
        )
    assert cold == warm and cold["TRITON_CACHE_DIR"] != deeper["TRITON_CACHE_DIR"]
    assert all(score.value is not None for score in chat.SUITE.scores(results))
    assert results[broken].failure == "out of memory" and results[small].figures["growth_MiB"][OURS] == 5
    assert results[llama].figures["GPU_us"][OURS] == 16 and results[llama].ratio(figure="peak_MiB") == 1.1
    report.show({"GPU": None}, [chat.SUITE], results)
    assert "80 layers" in capsys.readouterr().out
