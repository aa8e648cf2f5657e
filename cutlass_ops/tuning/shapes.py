"""Reads problems from the command line's words, such as `m=1,16 n=4096 k=4096 dtype=fp16`."""

import importlib
import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from cutlass_ops.kernels.runtime.tuned import plain
from cutlass_ops.tuning.calls import Like
from cutlass_ops.tuning.problems import Problem, parameters

_DTYPES = {
    "bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}  # fmt: skip
_DTYPES |= {plain(dtype): dtype for dtype in _DTYPES.values()}  # as the command prints them
_FLAGS = {"true": True, "false": False}
_MAX_SIZE = 2**31 - 1
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(,\d{1,3}(,\d{3})+)*")  # one or more numbers like 14,336


def parse(op: str, words: Sequence[str]) -> list[Problem]:
    """Returns a problem for each combination of the values. Raises ValueError or TypeError."""
    accepted, values = parameters(op), {}
    for word in words:
        name, _, texts = word.partition("=")
        if name not in accepted or name in values:
            raise ValueError(f"{word!r} was given; each word must be NAME=VALUE, once for any of {', '.join(accepted)}")
        values[name] = [_value(accepted[name], text) for text in _split(name, texts)]
    if missing := [name for name, each in accepted.items() if each.default is each.empty and name not in values]:
        raise ValueError(f"{op} needs {', '.join(missing)}, as in {missing[0]}=4096")
    problems = [Problem.of(op, dict(zip(values, each, strict=True))) for each in itertools.product(*values.values())]
    for problem in problems:
        _check(problem)
    return problems


def _split(name: str, texts: str) -> list[str]:
    """Splits a list at its commas, and refuses one in which they may separate thousands instead."""
    refusal = f"{name} is {texts!r}, in which a comma may separate thousands. Write a number without, as in {name}=4096"
    if re.search(r"\d,0\d", texts):
        raise ValueError(refusal)
    values = texts.split(",")
    if len(values) > 2 and not values[-1]:
        return values[:-1]
    for part in filter(_THOUSANDS.fullmatch, texts.split("+")):
        if any(int(each).bit_count() != 1 for each in part.split(",")):  # Powers of two, as in 64,128, are a list.
            raise ValueError(f"{refusal}. For several values, end the list with a comma: '{name}={texts},'")
    return values


def _value(parameter: inspect.Parameter, text: str) -> Any:
    if parameter.annotation in (bool, torch.dtype):
        choices: dict[str, Any] = _FLAGS if parameter.annotation is bool else _DTYPES
        if text.lower() not in choices:
            raise ValueError(f"{parameter.name} is {text!r}; it must be one of {', '.join(choices)}")
        return choices[text.lower()]
    is_one = parameter.annotation is int
    parts = [text] if is_one else text.split("+")
    if not all(part.isdecimal() and 0 < int(part) <= _MAX_SIZE for part in parts):
        several = "" if is_one else ", or several joined by +"
        raise ValueError(f"{parameter.name} is {text!r}; it must be a number from 1 to {_MAX_SIZE}{several}")
    return int(text) if is_one else tuple(map(int, parts))


def _check(problem: Problem) -> None:
    """Runs the op's own checks, on tensors with no memory."""

    def without_memory(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return list(map(without_memory, argument))
        is_tensor = isinstance(argument, Like)
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta") if is_tensor else argument

    op = importlib.import_module(f"cutlass_ops.ops.{problem.op}").OP
    try:
        given = problem.call(torch.device("meta")).named
        op(**{each.name: without_memory(given[each.name]) for each in op._schema.arguments if each.name in given})
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{problem} cannot run: {error}") from None
