"""One reader for each format. It returns the route of a layer, or raises `LayoutError`, and changes nothing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutlass_ops.hf.routes import ExpertsRoute, LayoutError, LinearRoute, Projection, Scheme
from cutlass_ops.ops.scales import BLOCK

Reader = Callable[[Any], nn.Module]

COMPRESSED_TENSORS = "compressed-tensors"


def identify(layer: nn.Module) -> tuple[str, Reader] | None:
    """Classes go by name: their packages need not be installed, and a subclass may compute something else."""
    kind = type(layer)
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
    return LinearRoute(_fine_grained_scheme(layer), layer.weight, layer.weight_scale_inv, layer.activation_scale)


def _fine_grained_experts(layer: Any) -> ExpertsRoute:
    scheme = _fine_grained_scheme(layer)
    is_static = layer.activation_scheme == "static"
    for flag in ("has_bias", "has_post_expert_norm", "is_transposed"):
        if getattr(layer, flag, False):
            raise LayoutError(f"it has {flag} set")
    down_input = layer.down_proj_activation_scale if is_static else None
    down = Projection(scheme, layer.down_proj, layer.down_proj_scale_inv, down_input)
    up_input = layer.gate_up_proj_activation_scale if is_static else None
    if not layer.has_gate:
        return ExpertsRoute(Projection(scheme, layer.up_proj, layer.up_proj_scale_inv, up_input), down, False)

    weight, scale = layer.gate_up_proj, layer.gate_up_proj_scale_inv
    experts, inner = weight.shape[0], weight.shape[1] // 2
    if scheme.weights == "block" and inner % BLOCK:
        raise LayoutError(f"its gate has {inner} rows, so a block might or might not span the gate and up halves")
    if scheme.weights == "tensor" and scale.shape == (experts, 2, 1):  # one for the gate, one for up
        scheme, scale = Scheme("row", "row"), scale.repeat_interleave(inner, dim=1)
    return ExpertsRoute(Projection(scheme, weight, scale, up_input), down, _is_swiglu(layer._apply_gate, weight.device))


def _is_swiglu(gate: Callable[[Tensor], Tensor], device: torch.device) -> bool:
    """Tried, not read from the layer's settings: each release adds other ways to clamp or cap a gate."""
    sizes = torch.logspace(-2, 5, 15, device=device)
    pairs = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2)
    return torch.allclose(gate(pairs), F.silu(pairs[:, :1]) * pairs[:, 1:])


def _fbgemm_linear(layer: Any) -> LinearRoute:
    # FBGEMM bounds a row's largest magnitude and saturates what is above it, which is to clamp the row.
    bound = layer.input_scale_ub.item()
    if not bound > 0:
        raise LayoutError(f"its input_scale_ub is {bound}")
    return LinearRoute(Scheme("row", "row", bound=bound, fast_accum=True), layer.weight, layer.weight_scale, None)


def _compressed_fp8_linear(layer: Any) -> LinearRoute:
    """What `use_optimized_inference=True` loads: always by row, with the scale already transposed."""
    return LinearRoute(Scheme("row", "row"), layer.weight, layer.weight_scale.mT, None)


def _compressed_linear(layer: Any) -> LinearRoute:
    _check_is_linear(layer)
    scheme = layer.quantization_scheme
    weights, inputs = scheme.weights, scheme.input_activations
    if weights is None or inputs is None or scheme.output_activations is not None:
        raise LayoutError("it does not quantize just its weight and its inputs")
    if (weights.num_bits, inputs.num_bits) != (8, 8):
        raise LayoutError(f"it has {weights.num_bits}-bit weights and {inputs.num_bits}-bit inputs")
    if not (weights.symmetric and inputs.symmetric):
        raise LayoutError("it has zero points")
    if hasattr(layer, "_original_forward_func"):
        raise LayoutError("it is offloaded")
    if not hasattr(layer, "weight"):
        raise LayoutError("its weight is packed")
    if layer.weight.element_size() > 1:
        raise LayoutError("its weight is not compressed; call prepare before the first forward")

    by_weight = {"tensor": "tensor", "channel": "row", "block": "block"}.get(weights.strategy)
    if by_weight is None:
        raise LayoutError(f"its weight is scaled by {weights.strategy}")
    if by_weight == "block":
        _check_blocks(weights.block_structure)
    input_scale = None
    if inputs.dynamic is False and inputs.strategy == "tensor":
        by_input, input_scale = "block" if by_weight == "block" else "tensor", layer.input_scale
    elif inputs.dynamic is True and inputs.strategy in ("tensor", "token"):
        by_input = "tensor" if inputs.strategy == "tensor" else "row"
    elif inputs.dynamic is True and inputs.strategy == "group" and inputs.group_size == BLOCK:
        by_input = "block"
    else:
        raise LayoutError(f"its inputs are scaled by {inputs.strategy}, with dynamic={inputs.dynamic}")
    dtype = torch.int8 if inputs.type == "int" else torch.float8_e4m3fn
    return LinearRoute(Scheme(by_weight, by_input, dtype), layer.weight, layer.weight_scale, input_scale)


def _torchao_linear(layer: Any) -> LinearRoute:
    _check_is_linear(layer)
    weight = layer.weight
    if type(weight).__name__ != "Float8Tensor":
        raise LayoutError(f"its weight is of type {type(weight).__name__}, not Float8Tensor")
    inputs = weight.act_quant_kwargs
    if inputs is None:
        raise LayoutError("it quantizes its weight alone")
    if inputs.hp_value_lb is not None:
        raise LayoutError("its input scales have a lower bound")

    if tuple(weight.block_size) == (1, weight.shape[1]):
        by_weight = "row"
    elif tuple(weight.block_size) == tuple(weight.shape) and type(inputs.granularity).__name__ != "PerBlock":
        by_weight = "tensor"
    else:
        _check_blocks(weight.block_size)
        by_weight = "block"
    granularity = inputs.granularity
    if type(granularity).__name__ == "PerTensor":
        by_input = "tensor"
    elif type(granularity).__name__ == "PerRow" and getattr(granularity, "dim", -1) == -1:
        by_input = "row"
    elif tuple(getattr(granularity, "block_size", ())) == (1, BLOCK):
        by_input = "block"
    else:
        raise LayoutError(f"its inputs are scaled by {granularity}")
    fast_accum = by_weight != "block" and weight.mm_config is not None and weight.mm_config.use_fast_accum
    scheme = Scheme(by_weight, by_input, inputs.float8_dtype, inputs.hp_value_ub, fast_accum)
    route = LinearRoute(scheme, weight.qdata, weight.scale, None)
    route.unwrapped = weight.qdata
    return route


def _check_is_linear(layer: nn.Module) -> None:
    if type(layer).forward is not nn.Linear.forward:
        raise LayoutError(f"it is of type {type(layer).__name__}, not a plain Linear")


def _check_blocks(size: list[int]) -> None:
    if tuple(size) != (BLOCK, BLOCK):
        raise LayoutError(f"its blocks are {list(size)}, not [{BLOCK}, {BLOCK}]")


_TRANSFORMERS_LAYERS: dict[str, tuple[str, Reader]] = {
    "FP8Linear": ("fine-grained FP8", _fine_grained_linear),
    "FP8Experts": ("fine-grained FP8", _fine_grained_experts),
    "FbgemmFp8Linear": ("FBGEMM FP8", _fbgemm_linear),
    "CompressedTensorsFP8Linear": (f"{COMPRESSED_TENSORS} FP8", _compressed_fp8_linear),
}
