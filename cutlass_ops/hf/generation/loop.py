"""The token loop of greedy choice and sampling: on the GPU, or on the host where each token needs Python."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from cutlass_ops.hf.generation import graphs
from cutlass_ops.hf.generation.passes import Passes
from cutlass_ops.hf.generation.sampler import Sampler, options_of, why_no_kernel
from cutlass_ops.ops import sampling

_STREAMERS = (type(None), transformers.TextStreamer, transformers.TextIteratorStreamer)


@dataclass
class Request:
    """What transformers hands to its own loop."""

    tokens: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any

    @property
    def new_tokens(self) -> int:
        return max(self.criteria.max_length - self.tokens.shape[1], 1)

    @property
    def has_own_rules(self) -> bool:
        """Whether a processor or a criterion is the user's code, which may do anything to the model."""
        rules = [*self.processors, *self.criteria]
        is_stock = all(type(rule).__module__.startswith("transformers.") for rule in rules)
        return not is_stock or any(isinstance(rule, transformers.PrefixConstrainedLogitsProcessor) for rule in rules)

    @property
    def has_own_streamer(self) -> bool:
        return type(self.streamer) not in (*_STREAMERS, transformers.AsyncTextIteratorStreamer)

    def returns(self, what: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{what}"))

    def for_kernels(self) -> dict[str, Any] | str:
        """Returns the sampler's options, or why the host must choose each token. It waits for the GPU."""
        if self.returns("scores") or self.returns("logits"):
            return "it returns scores or logits"
        if self.has_own_streamer:
            return f"its streamer, a {type(self.streamer).__name__}, may change the model between two tokens"
        reason = why_no_kernel(self.processors, self.criteria, self.tokens.shape[1])
        return reason or options_of([*self.processors, *self.criteria], self.tokens, self.config)


def on_gpu(request: Request, passes: Passes, logits: Tensor, options: dict[str, Any]) -> Any:
    """The host launches a step before it reads the tokens of the one before, so that the GPU never waits.

    That runs one step past an early end. It fills a slot that is not handed back; in a ring, one that has left the
    window. A recurrent state cannot be taken back, so where one is returned, the host waits.
    """
    prompt, start = request.tokens, passes.positions
    sampler = Sampler(passes.workspace, passes.tokens, logits.shape[1], bool(request.config.do_sample), options)
    lead = 0 if passes.is_recurrent and passes.is_cache_kept else 1
    mailboxes = [_Mailbox(status, passes.workspace.aside) for status in sampler.state.status]
    sampler(logits)
    mailboxes[0].post()

    chosen: list[list[int]] = []
    launched, limit, is_running = 1, request.new_tokens, True
    while is_running and len(chosen) < limit:
        while launched <= len(chosen) + lead and launched < limit:
            passes.sampled_step(sampler)
            mailboxes[launched % len(mailboxes)].post()
            launched += 1
        tokens, statuses = mailboxes[len(chosen) % len(mailboxes)].read()
        if sampling.INVALID in statuses:
            raise RuntimeError("cannot sample: a sequence's scores hold NaN or inf, or every token is suppressed")
        chosen.append(tokens)
        is_running = sampling.RUNNING in statuses
        if request.streamer is not None:
            request.streamer.put(torch.tensor(tokens))
    passes.finish(start + len(chosen) - 1)
    return _result(request, passes, torch.cat([prompt, torch.tensor(chosen).T.to(prompt.device)], 1))


def on_host(request: Request, passes: Passes, logits: Tensor) -> Any:
    """Each token is chosen as transformers would, with the same random numbers."""
    tokens, config = request.tokens, request.config
    all_scores: Any = () if request.returns("scores") else None
    all_logits: Any = () if request.returns("logits") else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in request.criteria)
    is_running = torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)
    while True:
        logits = logits.to(torch.float32, copy=True)
        scores = request.processors(tokens, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        with graphs.launching:
            chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        chosen = torch.where(is_running, chosen, config._pad_token_tensor) if pads else chosen
        tokens = torch.cat([tokens, chosen[:, None]], 1)
        is_running = is_running & ~request.criteria(tokens, all_scores).bool()
        if request.has_own_rules and not request.has_own_streamer:
            passes.notice_changes()  # while the GPU is still busy
        if request.streamer is not None:
            request.streamer.put(chosen.cpu())
        if not is_running.any():
            break
        if request.has_own_streamer:
            passes.notice_changes()
        logits = passes.step(tokens)
    passes.finish()
    return _result(request, passes, tokens, scores=all_scores, logits=all_logits)


class _Mailbox:
    """Brings a tensor's value, as of a point in the stream, to the host without waiting for later work.

    It copies on a stream `aside`: a copy between two steps keeps them 10 µs apart.
    """

    def __init__(self, source: Tensor, aside: torch.cuda.Stream | None) -> None:
        self._source, self._aside = source, aside
        self._written = torch.cuda.Event() if source.is_cuda else None

    def post(self) -> None:
        if self._written:
            self._written.record()

    def read(self) -> list[list[int]]:
        if self._written:
            self._written.synchronize()
        with torch.cuda.stream(self._aside) if self._aside else nullcontext():
            return self._source.tolist()


def _result(request: Request, passes: Passes, tokens: Tensor, **outputs: Any) -> Any:
    if request.streamer is not None:
        request.streamer.end()
    if not request.config.return_dict_in_generate:
        return tokens
    return GenerateDecoderOnlyOutput(sequences=tokens, **outputs, **{passes.keyword: passes.cache})
