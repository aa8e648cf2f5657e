"""One pass of a transformers model: as `optimize` would compile it, or else as `torch.compile` would."""

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn
from unittest import mock

import torch

from cutlass_ops.cli.subjects import PREFIX, SubjectError, skeleton
from cutlass_ops.kernels.runtime.target import capability, named_target
from cutlass_ops.report import Report
from cutlass_ops.report.words import amount, counted

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ENCODER_TOKENS = 128
_NOT_ITS_OWN = ", not in the checkpoint's own format"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SubjectError(f"{self.prog}: {message}\n{self.format_usage().strip()}")


def load(name: str, arguments: Sequence[str], target: str | None) -> Callable[[Report], None]:
    """Returns a function that compiles one pass, and tells the open report which that is.

    For a target the model has no weights. Without one it has random weights, and really runs.
    """
    options = _parse(arguments)
    for package in ("transformers", *["torchao"] * options.fp8):
        if importlib.util.find_spec(package) is None:
            raise SubjectError(f"This needs {package}: pip install {package}")
    config = skeleton.read_config(name)
    if options.layers:
        skeleton.keep_layers(config.get_text_config(), options.layers)
    source = skeleton.take_quantization(config)
    for option, given in {"--weights": options.weights, "--kv-cache": options.kv_cache}.items():
        if given and (target is None or options.dtype == "fp32"):
            raise SubjectError(f"{option} cannot go with --check or --dtype fp32.")
    options.writes_fp8 = target is not None and capability(target) >= 89
    if options.kv_cache == "fp8" and not options.writes_fp8:
        raise SubjectError("--kv-cache fp8 needs a target of sm89 or newer.")
    if source and options.weights:
        raise SubjectError("--weights was given, but the checkpoint is quantized already.")
    device = "meta" if target else "cuda" if torch.cuda.is_available() else "cpu"
    model = skeleton.build(config, _DTYPES[options.dtype], device)
    if options.fp8:
        _quantize(model)
    _settle_sizes(model, options, runs=target is None)
    if target is None or options.fp8:
        options.format = f"{'FP8' if options.fp8 else options.dtype}{_NOT_ITS_OWN * bool(source)}"
    else:
        model = _in_its_format(model, source, options)

    def run(report: Report) -> None:
        report.notes += options.notes
        if not (target and model.can_generate() and _preview(model, options, target, report)):
            _compile_forward(model, options, target, report)

    return run


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
        return int(text)

    parser = _Parser(prog=f"{PREFIX}MODEL", add_help=False, allow_abbrev=False)
    parser.add_argument("--batch", type=count, default=1)
    parser.add_argument("--tokens", type=count)
    parser.add_argument("--context", type=count)
    parser.add_argument("--layers", type=count)
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16")
    parser.add_argument("--kv-cache", choices=["fp8", "unquantized"])
    quantizing = parser.add_mutually_exclusive_group()
    quantizing.add_argument("--weights", choices=["fp8", "int8", "int4"])
    quantizing.add_argument("--fp8", action="store_true")
    options = parser.parse_args(arguments, argparse.Namespace(notes=[]))
    if options.tokens and options.context and options.tokens > options.context:
        parser.error(f"--tokens {options.tokens} do not fit in --context {options.context}")
    if options.fp8 and options.dtype != "bf16":
        parser.error("--fp8 needs --dtype bf16")
    return options


def _settle_sizes(model: Any, options: argparse.Namespace, runs: bool) -> None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2048
    if options.context and not model.can_generate():
        raise SubjectError("--context is for a model with a KV cache; this one is an encoder.")
    if options.kv_cache and not model.can_generate():
        raise SubjectError("--kv-cache is for a model with a KV cache; this one is an encoder.")
    if runs and max(options.context or 0, options.tokens or 0) > positions:
        raise SubjectError(f"The model has only {positions} positions, so it cannot run on more tokens.")
    options.tokens = options.tokens or (1 if model.can_generate() else min(_ENCODER_TOKENS, positions))
    options.context = options.context or max(options.tokens, min(2048, positions))


def _in_its_format(model: Any, source: Any, options: argparse.Namespace) -> Any:
    """Returns the model with blank weights, quantized as `from_pretrained` would leave it."""
    from cutlass_ops.hf.loading.blank import fill_with_blanks
    from cutlass_ops.hf.loading.cache_scheme import wanted_cache
    from cutlass_ops.hf.loading.outline import outline_checkpoint, outline_quantizing
    from cutlass_ops.hf.loading.readers import method_of
    from cutlass_ops.hf.loading.settings import Settings

    fill_with_blanks(model)
    options.format = options.weights or options.dtype
    if options.weights:
        options.notes += [f"off  other weights: {reason}" for reason in outline_quantizing(model, options.weights)]
    elif source:
        try:
            outline_checkpoint(model, source)
        except ValueError as error:
            options.format += f"{_NOT_ITS_OWN} ({error})"
            return skeleton.build(model.config, model.dtype, "meta")
        options.format = method_of(Settings(source))
        if options.writes_fp8:
            options.kv_cache = options.kv_cache or wanted_cache(Settings(source), [])
    return model


def _preview(model: Any, options: argparse.Namespace, target: str, report: Report) -> bool:
    """Optimizes the model, and returns whether that compiles the pass."""
    from cutlass_ops.hf.generation.passes import PROMPT, STEP
    from cutlass_ops.hf.loading.blank import fill_with_blanks
    from cutlass_ops.hf.preview import preview

    which = STEP if options.tokens == 1 else PROMPT
    report.subject = f"{which} after optimize(model), {_sizes(model, options)}"
    fill_with_blanks(model)
    sizes = {"batch": options.batch, "queries": options.tokens, "slots": options.context}
    summary = preview(model, which, sizes, named_target(target), options.kv_cache)
    report.notes += str(summary).splitlines()
    if towers := _bytes_outside_decoder(model):
        report.notes.append(f"off  the towers: their {amount(towers, 'B')} of weights run uncompiled, once a prompt")
    return which in summary.on


def _bytes_outside_decoder(model: Any) -> int:
    if model.config.get_text_config(decoder=True) is model.config:
        return 0
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    inside = {id(x) for part in parts for x in part.parameters()}
    return sum(x.numel() * x.itemsize for x in model.parameters() if id(x) not in inside)


def _compile_forward(model: Any, options: argparse.Namespace, target: str | None, report: Report) -> None:
    from cutlass_ops.lowering.inspection.explain import explaining

    instead = "; optimize(model) does not compile it (see below)" * bool(report.subject)
    report.subject = f'torch.compile(model, backend="cutlass_ops"), {_sizes(model, options)}{instead}'
    model = model.to("meta") if target else model
    with explaining(target) if target else nullcontext(), torch.no_grad():
        inputs = (_decoder_inputs if model.can_generate() else _encoder_inputs)(model, options, model.device)
        torch.compile(model)(**inputs)


def _sizes(model: Any, options: argparse.Namespace) -> str:
    cache = f", with {options.context} in the cache" * model.can_generate()
    layers = f", cut to {counted(model.config.get_text_config().num_hidden_layers, 'layer')}" * bool(options.layers)
    tokens = f"{counted(options.batch, 'sequence')} of {counted(options.tokens, 'new token')}"
    return f"for {tokens}{cache}{layers}, in {options.format}"


def _quantize(model: Any) -> None:
    """Quantizes the linears as torchao's rowwise FP8 does, without `quantize_`, which would ask for a GPU."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.common import KernelPreference
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    recipe = dict(
        granularity=PerRow(), mm_config=Float8MMConfig(use_fast_accum=True), kernel_preference=KernelPreference.TORCH
    )
    linears = [x for x in model.modules() if type(x) is torch.nn.Linear and x is not model.get_output_embeddings()]
    linears = [x for x in linears if x.in_features % 16 == 0 and x.out_features % 16 == 0]
    if not linears:
        raise SubjectError("--fp8 found no torch.nn.Linear to quantize in this model.")
    for linear in linears:
        weight = Float8Tensor.from_hp(linear.weight, act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**recipe), **recipe)
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)


def _encoder_inputs(model: Any, options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    tokens = _random_tokens(model, options.batch, options.tokens, device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _decoder_inputs(model: Any, options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Returns the inputs of the step that fills a static cache, as `generate` would pass it."""
    from transformers import StaticCache

    from cutlass_ops.hf.generation.tracing import cache_keyword, parameters_of

    count, context = options.tokens, options.context
    tokens = _random_tokens(model, options.batch, context, device)
    positions = torch.arange(context, device=device).repeat(options.batch, 1)
    shared = {cache_keyword(model): StaticCache(model.config, context), "use_cache": True}

    def inputs(part: slice) -> dict[str, Any]:
        placed = {"position_ids": positions[:, part].clone(), "attention_mask": torch.ones_like(tokens[:, : part.stop])}
        return (
            {"input_ids": tokens[:, part].clone()} | shared | (placed if "position_ids" in parameters_of(model) else {})
        )

    if count < context:
        # transformers reads its masks on the host unless it is being compiled, and a meta tensor has no values.
        with torch.no_grad(), mock.patch("torch.compiler.is_compiling", return_value=device.type == "meta"):
            model(**inputs(slice(-count)))
    return inputs(slice(-count, None))


def _random_tokens(model: Any, batch: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch, count), device=device)
