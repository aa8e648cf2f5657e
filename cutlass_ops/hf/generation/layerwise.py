"""A prompt that is more than token ids, such as one with images: the model's own forward, on compiled layers."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from cutlass_ops.hf.generation import graphs, stand_ins
from cutlass_ops.hf.generation.cache import OwnedCache
from cutlass_ops.hf.generation.program import Program
from cutlass_ops.hf.generation.snapshot import constants_of, decoder_layers
from cutlass_ops.hf.generation.tracing import Recurrent, Stub, cache_keyword, describe_call
from cutlass_ops.lowering.capturable import NotCapturableError, Sizes, Spec
from cutlass_ops.utils.errors import first_line


class LayerwisePass:
    """`weights` are each part's. The layers take `queries` tokens, of which the first are padding."""

    def __init__(self, program: Program, weights: Sequence[list[Tensor]], owned: OwnedCache, queries: int) -> None:
        self._program, self._weights, self._owned, self._queries = program, weights, owned, queries

    def __call__(self, model: Any, inputs: dict[str, Any], others: Collection[str], past: int, count: int) -> Tensor:
        """Returns the last logits of `count` new tokens. No layer may read the inputs that `others` names."""
        lengths = self._owned.lengths(past + count)
        counters = [x.to(model.device, torch.int32) for x in (lengths, lengths - self._owned.lengths(past))]
        cache, called = stand_ins.OuterCache(past), list[int]()

        def on_call(index: int, /, *args: Any, **kwargs: Any) -> Tensor:
            called.append(index)
            kwargs |= {name: stand_ins.Unknown(name) for name in others if kwargs.get(name) is inputs[name]}
            if isinstance(self._program.entries[index], Recurrent) and "attention_mask" in kwargs:
                kwargs["attention_mask"] = None  # The counts say the same.
            call = describe_call(args, kwargs, cache)
            return self._run_layer(index, call.template, call.tensors, counters, count)

        try:
            outputs = _with_stubs(model, on_call)(**inputs, **{cache_keyword(model): cache}, return_dict=True)
        except (NotCapturableError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # If the inputs are at fault, the model itself will say so.
            raise NotCapturableError(f"it does not run on compiled layers ({first_line(error)})") from error
        if called != list(range(len(self._program.layers))):
            raise NotCapturableError("it does not call each of its layers once")
        return outputs.logits[:, -1]

    def _run_layer(self, index: int, call: Any, tensors: list[Tensor], counters: list[Tensor], count: int) -> Tensor:
        sizes = {"batch": len(counters[0]), "queries": count, "slots": self._owned.slots()[index]}
        specs = tuple(self._spec(tensor, sizes) for tensor in tensors)
        tensors = [_padded(tensor, spec, self._queries) for tensor, spec in zip(tensors, specs, strict=True)]
        sizes["queries"] = self._queries
        with graphs.launching:
            layer = self._program.layer(index, call, specs).piece.for_sizes(sizes)
            (hidden,) = layer(sizes, [*counters, *tensors, *self._weights[index], *self._owned.states[index]])
        return hidden[:, -count:]

    def _spec(self, tensor: Tensor, sizes: Sizes) -> Spec:
        """That of a tensor which plain text would give the layers, or of a mask."""
        mask = Spec(("batch", 1, "queries", "queries"), torch.bool, tensor.device)
        for spec in (*self._program.entry.general.outputs, mask):
            if (spec.sized(sizes), spec.dtype, spec.device) == (list(tensor.shape), tensor.dtype, tensor.device):
                return spec
        raise NotCapturableError(f"its layers take a tensor of sizes {list(tensor.shape)} that text does not give them")


def _padded(tensor: Tensor, spec: Spec, queries: int) -> Tensor:
    """Returns it as compiled code takes it. The padding repeats the first token, and a mask hides it from all."""
    for dim, size in enumerate(spec.shape):
        if size == "queries" and (missing := queries - tensor.shape[dim]):
            places = torch.arange(-missing, queries - missing, device=tensor.device)
            tensor = tensor.index_select(dim, places.clamp(min=0))
            if dim == 3 and spec.shape[2] == "queries":
                tensor[..., :missing] = False
    return tensor.contiguous()


def _with_stubs(model: Any, on_call: Callable[..., Tensor]) -> Any:
    """Returns a copy of the modules from the model down to its layers, which shares all the others, such as a tower."""
    layers = decoder_layers(model)
    path = next(name for name, each in model.named_modules() if each is layers)
    child: Any = nn.ModuleList(Stub(on_call, index, constants_of(layer)) for index, layer in enumerate(layers))
    while path:
        path, _, name = path.rpartition(".")
        parent = model.get_submodule(path)
        twin = object.__new__(type(parent))
        vars(twin).update(_traced_configs(vars(parent)), _modules=parent._modules | {name: child})
        vars(twin).pop("_compiled_call_impl", None)  # It would call the original.
        child = twin
    return child


def _traced_configs(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes with a copy of each config, whose masks are the stand-in attention's."""
    attributes = dict(attributes)
    for name, config in attributes.items():
        if isinstance(config, PreTrainedConfig):
            attributes[name] = twin = copy.copy(config)
            vars(twin).update(_traced_configs(vars(config)), _attn_implementation_internal=stand_ins.ATTENTION)
    return attributes
