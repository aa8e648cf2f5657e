"""Tells of each graph break. Dynamo's own list lacks those that make it give up a whole function."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from traceback import StackSummary
from typing import Any
from unittest import mock

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import TracingContext

from cutlass_ops.utils.errors import first_line

# It takes the user's stack, the cause, dynamo's first hint, and whether the function is given up.
Listener = Callable[[StackSummary, str, str, bool], None]


def watching_breaks(tell: Listener) -> AbstractContextManager[Any]:
    log_graph_break = InstructionTranslatorBase.log_graph_break

    def logged(translator: Any, *args: Any, **kwargs: Any) -> None:
        reason, error = kwargs.get("reason", ""), kwargs.get("exc")
        if not getattr(error, "logged", False):
            message = str(error or reason)
            cause = ": ".join(filter(None, (first_line(message), _field("Explanation", message))))
            stack = getattr(error, "real_stack", None) or TracingContext.extract_stack()
            tell(stack, cause, _field("Hint", message), bool(re.search("skipping the (rest of the )?f", reason, re.I)))
        log_graph_break(translator, *args, **kwargs)

    return mock.patch.object(InstructionTranslatorBase, "log_graph_break", logged)


def _field(name: str, message: str) -> str:
    found = re.search(rf"^ *{name}: (.*)", message, re.MULTILINE)
    return found[1].strip() if found else ""
