"""Keeps a compile that is made only to be looked at out of dynamo's memory, for which dynamo has no switch.

Otherwise its shapes would make later compiles dynamic, and it would count towards their limit of recompiles.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import pgo
from torch._dynamo.symbolic_convert import InstructionTranslator

_NO_LIMIT = 1 << 20


class TemporaryCompiles:
    def __init__(self) -> None:
        self._earlier: dict[CodeType, list[CodeType]] = {}  # for each frame, what it had been compiled to before

    def note_frame(self) -> None:
        """Notes the frame that dynamo is compiling. The backend must call it."""
        code = InstructionTranslator.current_tx().f_code
        self._earlier.setdefault(code, [entry.code for entry in eval_frame._debug_get_cache_entry_list(code)])

    @contextmanager
    def forgotten(self) -> Iterator[None]:
        """At the end of the block, drops what the noted frames were compiled to inside it."""
        try:
            with (
                mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
                torch._dynamo.config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT),
            ):
                yield
        finally:
            for code, earlier in self._earlier.items():
                _forget(code, earlier)


def _forget(code: CodeType, earlier: list[CodeType]) -> None:
    if not earlier:
        eval_frame.reset_code(code)
    # One entry cannot be removed alone. But dynamo counts only those that were compiled for the same objects.
    for entry in eval_frame._debug_get_cache_entry_list(code):
        if not any(entry.code is kept for kept in earlier):
            entry.guard_manager.id_matched_objs = {"<explain>": weakref.ref(_forget)}
