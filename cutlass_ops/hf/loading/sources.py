"""Finds a checkpoint's quantized tensors, and the weight of the model that each belongs to.

The tensors say which layers are quantized. So no list of the layers that were left out is needed, or trusted.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import core_model_loading as conversion
from transformers.modeling_utils import load_state_dict

from cutlass_ops.hf.layers import EXPERT_PROJECTIONS, has_experts, linear_sizes
from cutlass_ops.hf.loading.stored import StoredLayer, naming
from cutlass_ops.hf.routes import LayoutError

_KEY = re.compile(r"(.*?)\.(weight\..+|[^.]+)")  # bitsandbytes keeps a weight's state under `weight.`
_STACK = re.compile(rf"({'|'.join(EXPERT_PROJECTIONS)})(?!_bias)(_.+)?")
QUANTIZED_NAME = re.compile(r"qweight|qzeros|scales|g_idx|SCB|weight_(packed|blocks|.*scale.*)|weight\..*absmax")

Tensors = dict[str, Tensor]


@dataclass
class Source:
    """The tensors of one of the model's weights: for each expert, those of each part that is joined along N."""

    module: Any
    attribute: str
    name: str  # of the module
    experts: int  # 0 for a linear
    n: int
    k: int
    parts: int = 1
    pieces: dict[tuple[int, int], tuple[str, Tensors]] = field(default_factory=dict)  # each with its stored name

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensors in self.pieces.values() for tensor in tensors.values())

    def layers(self, expert: int, device: torch.device) -> Iterator[StoredLayer]:
        for part in range(self.parts):
            if (expert, part) not in self.pieces:
                raise ValueError(f"{self.name} cannot be loaded: expert {expert} lacks a quantized {self.attribute}")
            name, tensors = self.pieces[expert, part]
            yield StoredLayer((name, self.name), self.n // self.parts, self.k, tensors, device)


def find_sources(model: Any, files: Sequence[str], conversions: Sequence[Any]) -> list[Source]:
    """`conversions` are transformers' own, from the checkpoint's names to the model's."""
    state, conversions = model.state_dict(), copy.deepcopy(conversions)
    renamings = [each for each in conversions if isinstance(each, conversion.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, conversion.WeightConverter)]
    modules, prefix = dict(model.named_modules()), model.base_model_prefix
    sources: dict[str, Source] = {}
    stacks = []
    for (layer, attribute), tensors in _by_weight(files).items():
        if not _is_quantized(tensors):
            continue
        key = f"{layer}.{attribute}"
        target, pattern = conversion.rename_source_key(key, renamings, converters, prefix, state)
        name, _, attribute = target.rpartition(".")
        if name not in modules or _is_the_models_own(modules[name], tensors):
            continue  # transformers loads it, or reports it as unexpected.
        with naming(layer):
            source = sources[target] = sources.get(target) or _source(modules[name], attribute, name)
            converter = next((each for each in converters if pattern in each.source_patterns), None)
            if source.experts and not key.endswith(".weight"):
                stacks.append((source, key, tensors, converter))
            else:
                source.pieces[_place(source, layer, converter, pattern)] = layer, tensors
    for source, key, tensors, converter in stacks:
        with naming(key):
            _add_stack(source, key, tensors, converter)
    return list(sources.values())


def _by_weight(files: Sequence[str]) -> Mapping[tuple[str, str], Tensors]:
    """Returns the files' tensors, which are mapped and not yet read. A stack of experts is named like a weight."""
    weights: dict[tuple[str, str], Tensors] = defaultdict(dict)
    for file in files:
        try:
            tensors = load_state_dict(file)
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from error
        for key, tensor in tensors.items():
            if match := _KEY.fullmatch(key):
                layer, name = match.groups()
                stack = _STACK.fullmatch(name)
                weights[layer, stack[1] if stack else "weight"]["weight" + (stack[2] or "") if stack else name] = tensor
    return weights


def _is_quantized(tensors: Tensors) -> bool:
    return ("weight" in tensors and _is_narrow(tensors["weight"])) or any(map(QUANTIZED_NAME.fullmatch, tensors))


def _is_the_models_own(module: nn.Module, tensors: Tensors) -> bool:
    """Returns whether the module has these very tensors, whose names only resemble those of a quantized layer."""
    own = module._parameters | module._buffers
    return all((x := own.get(name)) is not None and _is_narrow(x) == _is_narrow(y) for name, y in tensors.items())


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 or not tensor.is_floating_point()


def _source(module: Any, attribute: str, name: str) -> Source:
    if attribute == "weight" and (sizes := linear_sizes(module)):
        return Source(module, attribute, name, 0, *sizes)
    if attribute in EXPERT_PROJECTIONS and has_experts(module):
        weight = getattr(module, attribute)
        return Source(module, attribute, name, *(weight.mT if module.is_transposed else weight).shape)
    raise LayoutError(f"it is a quantized {type(module).__name__}; only linears and experts are read")


def _place(source: Source, layer: str, converter: Any, pattern: str | None) -> tuple[int, int]:
    """Returns the expert and the part that a layer of the checkpoint is."""
    if converter is None:
        return 0, 0
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    is_stacking = steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
    if not (source.experts and is_stacking and not source.module.is_transposed):
        raise LayoutError(f"transformers rearranges its weight, by {', '.join(name for name, _ in steps)}")
    source.parts = len(converter.source_patterns)
    return int(re.findall(r"\.(\d+)\.", layer)[-1]), converter.source_patterns.index(pattern)


def _add_stack(source: Source, key: str, tensors: Tensors, converter: Any) -> None:
    """Deals tensors that hold all the experts to each of them."""
    if "weight" in tensors and (converter is not None or source.module.is_transposed):
        raise LayoutError("its experts are stored transposed")
    for name, stack in tensors.items():
        if stack.shape[:1] != (source.experts,):
            raise LayoutError(f"a tensor of it has shape {list(stack.shape)}, for {source.experts} experts")
        for expert, tensor in enumerate(stack):
            for part in range(source.parts):
                _, own = source.pieces.setdefault((expert, part), (f"{key}[{expert}]", {}))
                own[name.replace("weight_activation", "activation")] = tensor
