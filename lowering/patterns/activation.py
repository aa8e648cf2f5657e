"""An activation, however it was spelled or decomposed: the nodes are read as a formula, and that is compared."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import sympy
from torch.fx import Node

from cutlass_ops.kernels.gemm.epilogue.activation import ACTIVATIONS, swish
from cutlass_ops.lowering.nodes import CAST, aten, is_tensor, value
from cutlass_ops.ops.checks import FLOATS

_MAX_NODES = 16  # The longest, the tanh form of gelu between casts, has 11.
_DIGITS = 7  # Constants must agree as far as float32 tells them apart.

_X = sympy.Symbol("x")
_exp, _erf, _relu = (sympy.Function(name) for name in ("Exp", "Erf", "Relu"))
_FUNCTIONS = SimpleNamespace(relu=_relu, erf=_erf, sigmoid=lambda x: 1 / (1 + _exp(-x)))
_sigmoid = _FUNCTIONS.sigmoid

_FORMULAS: dict[object, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.pow.Tensor_Scalar: lambda x, power: x ** int(power) if float(power) in (2, 3) else None,
    aten.exp.default: _exp,
    aten.erf.default: _erf,
    aten.relu.default: _relu,
    aten.sigmoid.default: _sigmoid,
    aten.tanh.default: lambda x: 2 * _sigmoid(2 * x) - 1,
}


@dataclass(frozen=True)
class Activation:
    name: str
    last: Node
    alpha: float | None = None  # It is silu in the form of `swish`.


def match_activation(source: Node, takes_alpha: bool = False) -> Activation | None:
    """Returns the activation that is applied to `source`, if nothing else reads `source` or any step on the way."""
    formulas = {source: _X}
    unread = set(source.users)
    while unread and len(formulas) <= _MAX_NODES:
        node = min(unread)  # Nodes compare by their place in the graph, so its inputs have been seen.
        formula = _formula(node, formulas)
        if formula is None:
            return None
        formulas[node] = formula
        unread.remove(node)
        if not unread and (name := _known_formulas().get(_normal_form(formula))):
            return Activation(name, node)
        if not unread and takes_alpha and (alpha := _alpha_of(formula)) is not None:
            return Activation("silu", node, alpha)
        unread.update(node.users)
    return None


def _formula(node: Node, formulas: dict[Node, Any]) -> Any:
    """Returns the node as a function of x and of plain numbers, or None."""
    if node.op != "call_function" or node.kwargs or not is_tensor(node) or value(node).dtype not in FLOATS:
        return None
    if any(source not in formulas for source in node.all_input_nodes):
        return None
    if node.target is CAST:
        return formulas[node.all_input_nodes[0]]
    numbers = [argument for argument in node.args if not isinstance(argument, Node)]
    if node.target not in _FORMULAS or not all(isinstance(n, (int, float)) and math.isfinite(n) for n in numbers):
        return None
    return _FORMULAS[node.target](*(formulas[x] if isinstance(x, Node) else sympy.Float(x) for x in node.args))


def _alpha_of(formula: Any) -> float | None:
    """Returns the number with which `swish` is this formula."""
    for exponential in formula.atoms(_exp):
        alpha = sympy.expand(-exponential.args[0] / _X)
        if alpha.is_Number and _normal_form(formula) == _normal_form(swish(_FUNCTIONS, _X, alpha)):
            return float(alpha)
    return None


def _normal_form(formula: Any) -> Any:
    formula = sympy.expand(formula)
    return formula.xreplace({x: sympy.Rational(f"{float(x):.{_DIGITS}g}") for x in formula.atoms(sympy.Float)})


@functools.cache
def _known_formulas() -> dict[Any, str]:
    return {_normal_form(formula(_FUNCTIONS, _X)): name for name, formula in ACTIVATIONS.items()}
