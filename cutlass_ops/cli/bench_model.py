"""`cutlass-ops bench hf:NAME`."""

import importlib.util
import json
import os
from dataclasses import asdict
from pathlib import Path

import torch
import typer

from cutlass_ops.bench import session, users_model
from cutlass_ops.bench.cases import OURS
from cutlass_ops.bench.suites.chat import NEW_TOKENS, PROMPT
from cutlass_ops.cli.shared import new_console, stop
from cutlass_ops.cli.subjects import SubjectError, skeleton
from cutlass_ops.utils.files import write_atomically


def subject_of(
    name: str, batch: int | None, prompt: int | None, weights: str | None, kv_cache: str | None
) -> users_model.Subject:
    """Refuses what the config alone rules out, before any weight is downloaded."""
    if importlib.util.find_spec("transformers") is None:
        stop("This needs transformers: pip install transformers")
    from cutlass_ops.hf.optimization import check_cache_choice
    from cutlass_ops.hf.quantizing import check_choice

    try:
        check_choice(weights)
        check_cache_choice(kv_cache)
        config = skeleton.read_config(name)
    except (SubjectError, ValueError) as error:
        stop(str(error))
    maker = skeleton.maker_of(config)
    if maker is None or maker.__name__ == "AutoModel":
        stop(f"A {config.model_type} model is not a causal language model, so it has no generate() to time.")
    room = (getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30) - NEW_TOKENS
    if (prompt or 1) > room:
        stop(f"The model's {room + NEW_TOKENS} positions do not hold a prompt of {prompt or 1} and {NEW_TOKENS} more.")
    dtype = "float16" if config.dtype == torch.float16 else "bfloat16"
    name = os.path.expanduser(name)
    subject = users_model.Subject(
        name, maker.__name__, dtype, batch or 1, prompt or min(PROMPT, room), weights, kv_cache
    )
    if skeleton.take_quantization(config) and (weights or not subject.has_weights):
        stop(f"The checkpoint is quantized, {'so it cannot go with --weights' if weights else 'but has no weights'}.")
    return subject


def run(subject: users_model.Subject, ours_only: bool, path: Path | None) -> bool:
    """Returns whether ours ran. Stock may lack a package for the checkpoint's format."""
    variants = [OURS] if ours_only else list(users_model.VARIANTS)
    timings = users_model.run(subject, variants, lambda variant: typer.echo(f"Timing {variant}...", err=True))
    console, machine = new_console(), session.this_machine()
    console.print(", ".join(f"{name} {machine[name]}" for name in ("GPU", "torch", "transformers")))
    users_model.show(console, subject, timings)
    if path:
        found = {name: asdict(timing) for name, timing in timings.items()}
        write_atomically(path, json.dumps({"machine": machine, "model": asdict(subject), **found}, indent=1).encode())
    return not timings[OURS].failure
