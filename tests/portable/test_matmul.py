"""The Triton matmul against float64: in the interpreter, and on a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from cutlass_ops.kernels.portable.gemm import heuristics, launch
from tests.card import CARD
from tests.portable.matmuls import CASES, EVERY_CONFIG, in_config


def _speed_up():
    """The interpreter patches `triton.language` again at each inner call, and checks every integer for overflow."""
    from triton.runtime import interpreter

    call = interpreter.InterpretedFunction.__call__
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: (
        self.rewrite()(*args, **kwargs) if "cutlass_ops" in self.fn.__module__ else call(self, *args, **kwargs)
    )
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def interpreted():
    """Runs a function in a process of its own, as Triton reads TRITON_INTERPRET on import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict("os.environ", TRITON_INTERPRET="1", CUTLASS_OPS_KERNELS="triton"):
            pool.submit(_speed_up).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def on_triton(cuda, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    return cuda


@pytest.mark.parametrize("case", CASES)
def test_in_the_interpreter(interpreted, case):
    interpreted(CASES[case], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_the_card(on_triton, case):
    CASES[case](on_triton)


@pytest.mark.gpu
@pytest.mark.parametrize("case", EVERY_CONFIG)
def test_every_config_on_the_card(on_triton, case):
    with mock.patch.object(launch, "choose", wraps=launch.choose) as spy:
        EVERY_CONFIG[case](on_triton)
    for config in heuristics.candidates(CARD.arch, spy.call_args.args[1]):
        in_config(config, EVERY_CONFIG[case], on_triton)
