"""One reader for each format. It returns the route of a layer, or raises `LayoutError`, and changes nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutlass_ops.hf.routes import ExpertsRoute, LayoutError, LinearRoute, Projection, Route, Scheme, scaled_linear
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.ops.matmul import TORCH_MATH
from cutlass_ops.ops.packed_weight import PackedWeight

Reader = Callable[[Any], Route]
_Projection = TypeVar("_Projection", bound=Projection)

COMPRESSED_TENSORS = "compressed-tensors"
FORMAT = "cutlass_ops_format"  # the attribute of a layer whose quantized weight we made


def identify(layer: nn.Module) -> tuple[str, Reader] | None:
    """Returns the name and the reader of a layer's format.

    Classes go by name: their packages need not be installed, and a subclass may compute something else.
    """
    kind = type(layer)
    if hasattr(layer, FORMAT):
        return getattr(layer, FORMAT), attrgetter("cutlass_ops")
    if kind.__module__.startswith("transformers.integrations.") and kind.__name__ in _TRANSFORMERS_LAYERS:
        return _TRANSFORMERS_LAYERS[kind.__name__]
    if getattr(layer, "quantization_scheme", None) is not None:
        return COMPRESSED_TENSORS, _compressed_linear
    if any(type(weight).__module__.startswith("torchao.") for weight in layer.parameters(recurse=False)):
        return "torchao", _torchao_linear
    return None


def _fine_grained_scheme(layer: Any) -> Scheme:
    if layer.activation_scheme not in ("dynamic", "static"):
        raise LayoutError(f"its activation scheme is {layer.activation_scheme!r}")
    if layer.block_size is None:
        return Scheme("tensor", "row")
    _check_blocks(layer.block_size)
    return Scheme("block", "block")


def _fine_grained_linear(layer: Any) -> LinearRoute:
    # In spite of its name, weight_scale_inv multiplies the stored weight.
    input_scale = None if layer.activation_scale is None else "activation_scale"
    return _checked(LinearRoute(_fine_grained_scheme(layer), "weight", "weight_scale_inv", input_scale), layer)


def _fine_grained_experts(layer: Any) -> ExpertsRoute:
    scheme = _fine_grained_scheme(layer)
    is_static = layer.activation_scheme == "static"
    for flag in ("has_bias", "has_post_expert_norm", "is_transposed"):
        if getattr(layer, flag, False):
            raise LayoutError(f"it has {flag} set")

    def projection(name: str, input_scale: str) -> Projection:
        if is_static and _was_loaded(getattr(layer, name)) and not _was_loaded(getattr(layer, input_scale)):
            raise LayoutError(f"transformers did not load its {input_scale}, which holds no values")
        return _checked(Projection(scheme, name, f"{name}_scale_inv", input_scale if is_static else None), layer)

    down = projection("down_proj", "down_proj_activation_scale")
    if not layer.has_gate:
        return ExpertsRoute(projection("up_proj", "gate_up_proj_activation_scale"), down)
    inner = layer.gate_up_proj.shape[1] // 2
    if scheme.weights == "block" and inner % BLOCK:
        raise LayoutError(f"its gate has {inner} rows, so a block might or might not span the gate and up halves")
    return experts_route(layer, projection("gate_up_proj", "gate_up_proj_activation_scale"), down)


def experts_route(layer: Any, up: Projection, down: Projection) -> ExpertsRoute:
    gates = [Gate(activation="silu")] if layer.has_gate else []
    limit, alpha = (getattr(layer, name, None) for name in ("limit", "alpha"))
    in_blocks = up.scheme is not None and up.scheme.weights == "block"
    if gates and not in_blocks and all(isinstance(x, (int, float)) and 0 < x < math.inf for x in (limit, alpha)):
        gates.append(Gate(True, limit, alpha, 1.0, "silu"))  # gpt-oss's
    weight = getattr(layer, up.weight)
    if isinstance(weight, PackedWeight) and weight.n % (2 * weight.operand.format(weight.k).block_n):
        gates = gates[1:]  # Its halves meet inside a block.
    if (gate := next((gate for gate in gates if _computes(layer._apply_gate, gate, weight.device)), None)) is None:
        return ExpertsRoute(up, down)
    settings = [(name, x) for name, x in vars(layer).items() if x is None or isinstance(x, (int, float))]
    return ExpertsRoute(
        up, down, gate, tuple((name, x) for name, x in settings if name != "training" and name[0] != "_")
    )


def _was_loaded(parameter: Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


def _computes(function: Callable[[Tensor], Tensor], gate: Gate, device: torch.device) -> bool:
    """Whether a layer's function is this gate. It is run to find out, as each release adds other ways to clamp one."""
    sizes = torch.logspace(-2, 5, 15, device=device)
    pairs = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2)
    rows = torch.cat([pairs, pairs.roll(47, 0)], 1)  # With four columns, halves differ from even and odd ones.
    return torch.allclose(function(rows), gate.apply(TORCH_MATH, *(rows[:, share] for share in gate.columns(4))))


def _fbgemm_linear(layer: Any) -> LinearRoute:
    # FBGEMM bounds a row's largest magnitude and saturates what is above it, which is to clamp the row.
    bound = layer.input_scale_ub.item()
    if not bound > 0:
        raise LayoutError(f"its input_scale_ub is {bound}")
    scheme = Scheme("row", "row", fast_accum=True)
    return _checked(LinearRoute(scheme, "weight", "weight_scale", input_bound="input_scale_ub"), layer)


def _compressed_fp8_linear(layer: Any) -> LinearRoute:
    """Reads what `use_optimized_inference=True` loads, which is always scaled by row."""
    return _checked(LinearRoute(Scheme("row", "row"), "weight", "weight_scale"), layer)


def _compressed_linear(layer: Any) -> LinearRoute:
    _check_is_linear(layer)
    scheme = layer.quantization_scheme
    weights, inputs = scheme.weights, scheme.input_activations
    ours, is_static = compressed_scheme(weights, inputs if scheme.output_activations is None else None)
    if hasattr(layer, "_original_forward_func"):
        raise LayoutError("it is offloaded")
    if not hasattr(layer, "weight"):
        raise LayoutError("its weight is packed")
    if layer.weight.element_size() > 1:
        raise LayoutError("its weight is not compressed; call prepare before the first forward")
    return _checked(LinearRoute(ours, "weight", "weight_scale", "input_scale" if is_static else None), layer)


def compressed_scheme(weights: Any, inputs: Any) -> tuple[Scheme, bool]:
    """Returns the scheme for compressed-tensors' arguments, and whether the inputs' scale is static."""
    if weights is None or inputs is None:
        raise LayoutError("it does not quantize just its weight and its inputs")
    if (weights.num_bits, inputs.num_bits) != (8, 8):
        raise LayoutError(f"it has {weights.num_bits}-bit weights and {inputs.num_bits}-bit inputs")
    if not (weights.symmetric and inputs.symmetric):
        raise LayoutError("it has zero points")
    by_weight = {"tensor": "tensor", "channel": "row", "block": "block"}.get(weights.strategy)
    if by_weight is None:
        raise LayoutError(f"its weight is scaled by {weights.strategy}")
    if by_weight == "block":
        _check_blocks(weights.block_structure)
    is_static = inputs.dynamic is False and inputs.strategy == "tensor"
    if is_static:
        by_input = "block" if by_weight == "block" else "tensor"
    elif inputs.dynamic is True and inputs.strategy in ("tensor", "token"):
        by_input = "tensor" if inputs.strategy == "tensor" else "row"
    elif inputs.dynamic is True and inputs.strategy == "group" and inputs.group_size == BLOCK:
        by_input = "block"
    else:
        raise LayoutError(f"its inputs are scaled by {inputs.strategy}, with dynamic={inputs.dynamic}")
    dtype = torch.int8 if inputs.type == "int" else torch.float8_e4m3fn
    scheme = Scheme(by_weight, by_input, dtype)
    scheme.check_operands(torch.int8 if weights.type == "int" else torch.float8_e4m3fn)
    return scheme, is_static


@dataclass(frozen=True)
class TorchaoRoute:
    """torchao keeps the scheme inside the weight, so that too is read at every call."""

    def forward(self, layer: Any, input: Tensor) -> Tensor:
        weight = layer.weight
        try:
            scheme = _torchao_scheme(weight)
        except LayoutError:  # Another kind of weight has replaced ours.
            return F.linear(input, weight, layer.bias)
        if (bound := weight.act_quant_kwargs.hp_value_ub) is not None:
            input = input.clamp(-bound, bound)
        return scaled_linear(input, weight.qdata, weight.scale, layer.bias, scheme, None)


def _torchao_linear(layer: Any) -> TorchaoRoute:
    _check_is_linear(layer)
    _torchao_scheme(layer.weight).check(layer.weight.qdata, layer.weight.scale)
    return TorchaoRoute()


def _torchao_scheme(weight: Any) -> Scheme:
    """Every use of the wrapper as a tensor, even for its shape, is slow, so only its fields are read."""
    if type(weight).__name__ != "Float8Tensor":
        raise LayoutError(f"its weight is of type {type(weight).__name__}, not Float8Tensor")
    inputs = weight.act_quant_kwargs
    if inputs is None:
        raise LayoutError("it quantizes its weight alone")
    if inputs.hp_value_lb is not None:
        raise LayoutError("its input scales have a lower bound")

    block, shape, granularity = tuple(weight.block_size), tuple(weight.qdata.shape), inputs.granularity
    kind = type(granularity).__name__
    if block == (1, shape[1]):
        by_weight = "row"
    elif block == shape and kind != "PerBlock":
        by_weight = "tensor"
    else:
        _check_blocks(block)
        by_weight = "block"
    if kind == "PerTensor":
        by_input = "tensor"
    elif kind == "PerRow" and getattr(granularity, "dim", -1) == -1:
        by_input = "row"
    elif tuple(getattr(granularity, "block_size", ())) == (1, BLOCK):
        by_input = "block"
    else:
        raise LayoutError(f"its inputs are scaled by {granularity}")
    fast_accum = by_weight != "block" and weight.mm_config is not None and weight.mm_config.use_fast_accum
    return Scheme(by_weight, by_input, inputs.float8_dtype, fast_accum)


def _checked(projection: _Projection, layer: nn.Module) -> _Projection:
    projection.check(layer)
    return projection


def _check_is_linear(layer: nn.Module) -> None:
    if type(layer).forward is not nn.Linear.forward:
        raise LayoutError(f"it is of type {type(layer).__name__}, not a plain Linear")


def _check_blocks(size: Sequence[int]) -> None:
    if tuple(size) != (BLOCK, BLOCK):
        raise LayoutError(f"its blocks are {list(size)}, not [{BLOCK}, {BLOCK}]")


_TRANSFORMERS_LAYERS: dict[str, tuple[str, Reader]] = {
    "FP8Linear": ("fine-grained FP8", _fine_grained_linear),
    "FP8Experts": ("fine-grained FP8", _fine_grained_experts),
    "FbgemmFp8Linear": ("FBGEMM FP8", _fbgemm_linear),
    "CompressedTensorsFP8Linear": (f"{COMPRESSED_TENSORS} FP8", _compressed_fp8_linear),
}
