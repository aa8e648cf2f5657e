"""The compiled programs of one model, looked up by what the model is now."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from cutlass_ops import settings
from cutlass_ops.hf.generation import graphs, rehearsal
from cutlass_ops.hf.generation.cache import stored_as
from cutlass_ops.hf.generation.program import Form, Memo, Program
from cutlass_ops.hf.generation.snapshot import Snapshot, layer_paths
from cutlass_ops.hf.masks import check_model
from cutlass_ops.kernels.runtime import machine
from cutlass_ops.lowering.capturable import NotCapturableError
from cutlass_ops.lowering.inspection import checking, recording
from cutlass_ops.tuning import compiling
from cutlass_ops.utils.errors import first_line

log = logging.getLogger("cutlass_ops")


class Library:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache_dtype: torch.dtype | None = None  # of keys and values, if it is not their own
        self._snapshot: Snapshot | None = None
        self.obstacle: str | None = None  # why nothing of the model, as it is now, can be compiled
        self._settings: object = None
        self._memos: dict[object, Memo] = {}  # by the settings
        self._programs = Memo()  # of the snapshot, by their form
        self._builder: compiling.Builder | None = None
        self._warned: set[str] = set()

    def refresh(self) -> tuple[list[list[Tensor]], int]:
        """Catches up with the model and the settings, and returns each part's weights and their addresses' hash."""
        with graphs.launching:
            weights, now = self._snapshot and self._snapshot.weights(), _settings()
            if weights is None or now != self._settings:
                self._snapshot, self._settings, self._programs = None, now, Memo()
                try:
                    self._snapshot = Snapshot(self.model)
                    self.obstacle, weights = self._snapshot.obstacle, self._snapshot.weights()
                except (NotCapturableError, RuntimeError) as error:  # as for a sparse weight, which has no address
                    self.obstacle = first_line(error)
            return weights or [], self._snapshot.addresses if self._snapshot else 0

    @property
    def most_positions(self) -> float:
        """Compiled code is right for sequences up to this long."""
        return self._snapshot.most_positions if self._snapshot else math.inf

    def program(self, form: Form, compiles: bool = True) -> Program:
        """Raises `NotCapturableError` with the reason, if there is none."""
        form = form._replace(entries=stored_as(form.entries, self.cache_dtype))
        with graphs.launching:
            program: Program = self._programs.of(form, lambda: self._find(form))
            if compiles:
                self._programs.of(("finished", form), lambda: self._finish(program))
            return program

    def wait_for_kernels(self) -> None:
        with graphs.launching:
            builder, self._builder = self._builder, None
            if builder:
                list(_shown(builder.finish(), len(builder.added), "compiling kernels"))

    def warn(self, what: str, reason: object) -> None:
        if (message := f"{what} takes a slower path: {reason}") not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _finish(self, program: Program) -> bool:
        """Compiles its pieces. Its CuTe kernels go on compiling in other processes."""
        is_step, is_ahead = program.form.is_step, self.model.device.type == "cuda" and not checking.is_on()
        if pieces := [piece for piece in program.pieces() if not piece.is_finished]:
            if is_ahead and not machine.why_no_dsl():
                self._builder = self._builder or compiling.Builder()
            paths = layer_paths(self.model)
            for piece in _shown(pieces, len(pieces), f"compiling the {'decode step' if is_step else 'prompt'}"):
                with recording.standing_for([paths[depth] for depth in program.depths_of(piece)]):
                    if is_ahead:
                        rehearsal.finish(program, piece, self.refresh()[0], self._want)
                    piece.finish()
            if is_ahead and is_step:
                rehearsal.load_sampling(program.logits)
        return True

    def _want(self, kernels: set[Any]) -> None:
        if self._builder:
            self._builder.add(kernels)

    def _find(self, form: Form) -> Program:
        if self.obstacle or self._snapshot is None:
            raise NotCapturableError(self.obstacle)
        try:
            check_model(type(self.model.config.get_text_config(decoder=True)).__module__)
        except ValueError:
            raise NotCapturableError("it has an attention of its own") from None
        memo, parts = self._memos.setdefault(self._settings, Memo()), tuple(self._snapshot.parts)
        return memo.of((parts, form), lambda: Program(parts, form, self.model.device, memo))


def _settings() -> Sequence[object]:
    """What compiled code depends on, beside the model."""
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction
    return settings.route(), settings.kernels(), settings.disabled(), checking.is_on(), precision


def _shown(jobs: Iterable[Any], count: int, title: str) -> Iterable[Any]:
    console = Console(stderr=True)
    return track(jobs, title, count, console=console, transient=True, disable=not console.is_terminal)
