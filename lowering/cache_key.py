"""Our part of the key of Inductor's and AOTAutograd's graph caches: all that can change what the pass does."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import BypassFxGraphCache

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import dispatch, table, tuned
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.lowering import autotune, routing
from cutlass_ops.lowering.inspection import checking, recording


def cache_key(their_pass: Any) -> tuple[object, ...]:
    """Returns the key for our pass together with the user's, if any. Raises where the caches must not be used."""
    if recording.is_on():
        raise BypassFxGraphCache("cutlass_ops is recording, and a cache hit would skip its pass")
    if checking.is_on():
        raise BypassFxGraphCache("cutlass_ops is checking, and its checks belong to this process")
    if autotune.is_commanded():
        raise BypassFxGraphCache("cutlass_ops is tuning, and a cache hit would skip its pass")
    their_key = their_pass.uuid() if hasattr(their_pass, "uuid") else None
    if their_pass and not their_key:
        raise BypassFxGraphCache("the pass that runs before cutlass_ops has no uuid")
    chosen = settings.route(), settings.kernels(), settings.disabled(), _tuning_results()
    return _source_hash(), *chosen, _available_kernels(), routing.is_inside_autograd_function(), their_key


def _available_kernels() -> str:
    """Returns which kernels each card has. That changes with the DSL, a verification or the card."""
    return repr([(target, dispatch.choose(op, target)) for target in _cards() for op in table.OPS])


def _tuning_results() -> str:
    # A graph that tunes is stored under the results from before it. With no file yet, that key would come again
    # once the file is deleted, and the hit would tune nothing.
    for card in _cards() if autotune.is_on() else ():
        if card not in tuned.cards():
            tuned.keep(card)
    return tuned.digest()


def _cards() -> list[Target]:
    if not torch.cuda.is_initialized() or torch.version.cuda is None:
        return []
    return sorted({gpu_target(index) for index in range(torch.cuda.device_count())}, key=repr)


@functools.cache
def _source_hash() -> str:
    package = Path(settings.__file__).parent
    digest = hashlib.sha256()
    # Each by name: in a checkout two of them are symlinks, which a search from the top would not follow.
    for folder in ("ops", "lowering", "kernels"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(f"{path.relative_to(package)}\0".encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()
