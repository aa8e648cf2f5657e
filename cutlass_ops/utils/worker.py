"""Runs functions in another process, so that a crash, a hang or a broken CUDA context costs one case alone."""

import multiprocessing
import os
import pickle
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import torch

T = TypeVar("T")


class WorkerError(Exception):
    """The call raised, hung or took its process down."""


class Worker:
    """A process that keeps its state between calls. If it is lost, the next call starts a new one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def call(self, function: Callable[..., T], *args: Any, timeout: float = 60) -> T:
        if timeout <= 0:
            raise WorkerError("no time was left to start it")
        if not self.is_alive:
            self._start()
        try:
            self._pipe.send((function, args))
            if not self._pipe.poll(timeout):
                self.close()
                raise WorkerError(f"no answer within {timeout:.3g} s")
            value, error, is_usable = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerError(f"the process died with exit code {self._process.exitcode}") from None
        if not is_usable:
            self.close()
        if error:
            raise WorkerError(error)
        return value

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, self._environment), daemon=True)
        self._process.start()
        far_end.close()


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_grad_enabled(False)
    while True:
        try:
            function, args = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return
        value, error = None, None
        try:
            value = function(*args)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}\n\n{traceback.format_exc()}"
        # Plain pickle copies tensors; the pipe's own would put them in shared memory that dies with this process.
        pipe.send_bytes(pickle.dumps((value, error, _cuda_is_usable())))


def _cuda_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
