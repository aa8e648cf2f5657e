"""An op's schema and the types that it accepts, from the annotated fields of its dataclass."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.activation import ACTIVATIONS
from cutlass_ops.ops.checks import either, refuse_type

Mutated = Annotated[Tensor, "The op writes to it."]
ActivationName = Annotated[str | None, "It names an activation."]
SymbolicInt = Annotated[int | None, "It may follow a dynamic size."]

_NONE = type(None)
# By annotation: the type in a schema, the Python types that it takes, and those in words.
_KINDS: dict[Any, tuple[str, tuple[type, ...], str]] = {
    Tensor: ("Tensor", (Tensor,), "a tensor"),
    Mutated: ("Tensor({}!)", (Tensor,), "a tensor"),
    Tensor | None: ("Tensor?", (Tensor, _NONE), "a tensor or None"),
    list[Tensor]: ("Tensor[]", (list,), "a list of tensors"),
    list[Tensor | None]: ("Tensor?[]", (list,), "a list of tensors"),
    bool: ("bool", (bool,), "True or False"),
    bool | None: ("bool?", (bool, _NONE), "True, False or None"),
    int: ("int", (int,), "an integer"),
    int | None: ("int?", (int, torch.SymInt, _NONE), "an integer or None"),
    SymbolicInt: ("SymInt?", (int, torch.SymInt, _NONE), "an integer or None"),
    float: ("float", (int, float), "a number"),
    float | None: ("float?", (int, float, _NONE), "a number or None"),
    str: ("str", (str,), "a string"),
    ActivationName: ("str?", (str, _NONE), f"None, {either(ACTIVATIONS)}"),
    torch.dtype: ("ScalarType", (torch.dtype,), "a torch.dtype"),
    torch.dtype | None: ("ScalarType?", (torch.dtype, _NONE), "a torch.dtype or None"),
}


class Parameter(NamedTuple):
    name: str
    types: tuple[type, ...]
    accepted: str


def schema_of(name: str, call: type, returns: str) -> str:
    def declared(field: dataclasses.Field[Any]) -> str:
        default = f'"{field.default}"' if isinstance(field.default, str) else field.default
        kind = _KINDS[field.type][0].format(field.name)
        return f"{kind} {field.name}" + ("" if default is dataclasses.MISSING else f"={default}")

    return f"{name}({', '.join(map(declared, dataclasses.fields(call)))}) -> {returns}"


def parameters_of(call: type) -> tuple[Parameter, ...]:
    return tuple(Parameter(field.name, *_KINDS[field.type][1:]) for field in dataclasses.fields(call))


def check_types(parameters: Sequence[Parameter], args: Sequence[Any]) -> None:
    """The dispatcher's own error for a wrong type is a RuntimeError that quotes the whole schema."""
    for (name, types, accepted), value in zip(parameters, args, strict=False):
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            refuse_type(name, value, accepted)
