"""Runs a call in a chosen way, checks it and times it. The program around it notices nothing."""

import enum
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.tuned import Offer, Steering
from cutlass_ops.ops.operator import OPERATORS
from cutlass_ops.tuning import timing
from cutlass_ops.tuning.accuracy import WrongResultError, compare
from cutlass_ops.tuning.calls import Call, Operands
from cutlass_ops.utils.errors import first_line

Candidate = Callable[[Operands], Any]


class Way(enum.Enum):
    """How a trial runs a call, where it is given neither a config nor a Steering."""

    USUAL = "as any caller would, with the tuning results"
    REFERENCE = "on the op's reference"


_LOCK = threading.RLock()  # Two timings at once would spoil each other.
_way: ContextVar[Any] = ContextVar("way", default=None)


def why_no_timing(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "the tensors are not on an NVIDIA GPU"
    return "a CUDA graph is being captured" if torch.cuda.is_current_stream_capturing() else None


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Shields trials from the program's modes, and must surround them. Other threads' calls run as ever."""
    with (
        _LOCK,
        mock.patch.object(dispatch, "kernel_for", partial(_steered, dispatch.kernel_for)),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        # Outside it, a capture fails while a CUDA graph that was captured inside it lives.
        torch.inference_mode(),
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
    ):
        try:
            yield
        finally:
            if device.type == "cuda":
                timing.release()


def is_running() -> bool:
    """Whether the call that this thread is in is a trial."""
    return _way.get() is not None


def candidate(op: str, way: Any) -> Candidate:
    """Returns a function that runs the op with a config, a Steering or a Way."""
    function = OPERATORS[op].run_into

    def run(operands: Operands) -> list[Tensor]:
        token = _way.set(way)
        try:
            function(**operands)
        finally:
            _way.reset(token)
        return [operands["out"]]

    return run


def offer_for(call: Call, operands: Operands) -> Offer | None:
    """Returns the configs that the launcher offers for the call, or None if it runs on no kernel of ours."""
    try:
        if dispatch.kernel_for(call.op, call.device):
            candidate(call.op, Steering.OFFER)(operands)
    except Offer as offer:
        return offer.with_traceback(None)
    return None


def faults(op: str, operands: Operands, candidates: Mapping[str, Candidate]) -> dict[str, str]:
    """Returns the fault of each candidate that fails, disagrees with the reference or does not repeat its own bits."""
    expected = _result(candidate(op, Way.REFERENCE), operands)
    found = {}
    for name, each in candidates.items():
        try:
            first, second = _result(each, operands), _result(each, operands)
            compare(first, expected)
            if not torch.equal(first.float(), second.float()):
                raise WrongResultError("the same call gave two different results")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            found[name] = first_line(error)
    return found


def rotation(call: Call) -> list[Operands]:
    return call.operands(copies=timing.copies_needed(call.streamed_bytes))


def microseconds(candidates: Mapping[str, Candidate], sets: Sequence[Operands]) -> dict[str, float]:
    return timing.time_interleaved({name: [partial(run, each) for each in sets] for name, run in candidates.items()})


def _result(run: Candidate, operands: Operands) -> Tensor:
    out = operands["out"]
    out.copy_(torch.full((), torch.nan, device=out.device))  # It may hold the last candidate's right answer.
    return torch.cat(run(operands), -1)


def _steered(kernel_for: Callable[..., Any], op: str, device: torch.device) -> Callable[..., None] | None:
    way, launch = _way.get(), kernel_for(op, device)
    if way is None or way is Way.USUAL:
        return launch
    if way is Way.REFERENCE:
        return None
    if op == "decode_attention":  # Its config is the number of splits.
        return lambda plan, request: launch(plan, replace(request, num_splits=way))
    return partial(launch, config=way)
