"""What a recurrent layer is traced with: a convolution's state and a gated delta rule that pass over the padding.

transformers' own loop over the prompt would be unrolled for one length. A layer with another rule is refused.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cutlass_ops.lowering.capturable import NotCapturableError
from cutlass_ops.ops.delta_rule import delta_rule

_CHUNKED_RULE = "torch_chunk_gated_delta_rule"
# transformers sends these to fla or causal-conv1d if they are installed, whose kernels cannot be traced.
_WITH_KERNELS = (_CHUNKED_RULE, "torch_recurrent_gated_delta_rule", "causal_conv1d_fn", "causal_conv1d_update")
OTHER_RULE = "its recurrent layers are neither convolutions nor gated delta rules"


@contextmanager
def in_plain_pytorch(objects: Sequence[object]) -> Iterator[None]:
    """Has the modeling code of `objects` run its own version of those functions."""
    with ExitStack() as stack, _WrittenOutConvolution():
        for name in _WITH_KERNELS:
            for code in _code_with(name, objects):
                stack.enter_context(_replaced(code, name, inspect.unwrap(getattr(code, name))))
        yield


@contextmanager
def without_padding(objects: Sequence[object], entry: Any, counts: Tensor) -> Iterator[None]:
    """Has `entry`, a copy of transformers' cache of one layer, take only the last `counts` tokens of a prompt."""
    convolutions, rules = (
        [index for index, state in getattr(entry, name, {}).items() if state is not None]
        for name in ("conv_states", "recurrent_states")
    )
    if rules and not _code_with(_CHUNKED_RULE, objects):
        raise NotCapturableError(OTHER_RULE)

    def rule(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rules.pop()
        return _chunked_rule(counts, *args, **kwargs)

    def update_conv_state(new: Tensor, state_idx: int = 0, **_: object) -> Tensor:
        """Returns the state and then `new`, with the state moved up to the first real token."""
        convolutions.remove(state_idx)
        state, padding = entry.conv_states[state_idx], new.shape[2] - counts[:, None, None]
        kept, tokens = state.shape[2], F.pad(new.mT, (0, 0, state.shape[2], 0))
        places = torch.arange(tokens.shape[1], device=new.device)[:, None] - padding
        earlier = state.mT.gather(1, places.clamp(0, kept - 1).expand_as(tokens))
        joined = torch.where(places < kept, earlier, tokens).mT
        state.copy_(joined[..., -kept:])
        return joined

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(entry, "update_conv_state", update_conv_state, create=True))
        for code in _code_with(_CHUNKED_RULE, objects):
            stack.enter_context(_replaced(code, _CHUNKED_RULE, rule))
        yield
    if convolutions or rules:
        raise NotCapturableError(OTHER_RULE)


class _WrittenOutConvolution(TorchFunctionMode):
    """Inductor fuses a sum over the taps with its neighbours. A convolution's backend would depend on the sizes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_conv1d if function is F.conv1d else function)(*args, **kwargs or {})


def _conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> Tensor:  # fmt: skip
    is_depthwise = input.ndim == 3 and weight.shape[:2] == (groups, 1) and input.dtype == weight.dtype
    if not (is_depthwise and stride == 1 and dilation == 1 and isinstance(padding, int)):
        return F.conv1d(input, weight, bias, stride, padding, dilation, groups)
    # The channels stay innermost, as the projections on both sides have them.
    padded, taps = F.pad(input.mT, (0, 0, padding, padding)).float(), weight.shape[2]
    length = padded.shape[1] - taps + 1
    terms = (padded[:, tap : tap + length] * weight[:, 0, tap].float() for tap in range(taps))
    return sum(terms, 0 if bias is None else bias.float()).to(input.dtype).mT  # type: ignore[union-attr]


def _code_with(name: str, objects: Sequence[object]) -> list[ModuleType]:
    sources = [each for each in {type(x).__module__ for x in objects} if each.startswith("transformers.models.")]
    return [sys.modules[source] for source in sources if name in vars(sys.modules[source])]


def _replaced(code: ModuleType, name: str, ours: Callable[..., Any]) -> Any:
    """Returns a context in which this thread gets `ours`, and any other what it had."""
    theirs, tracer = getattr(code, name), get_ident()
    return mock.patch.object(code, name, lambda *x, **y: (ours if get_ident() == tracer else theirs)(*x, **y))


def _chunked_rule(
    counts: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor]:
    q, k = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    if initial_state is None:
        initial_state = k.new_zeros(value.shape[0], value.shape[2], k.shape[3], value.shape[3])
    operands = q * q.shape[3] ** -0.5, k, value, g, beta
    exact = query.dtype == torch.float32
    out, state = delta_rule(*(x.float().contiguous() for x in operands), counts, initial_state.float(), exact)
    return out.to(query.dtype), state
