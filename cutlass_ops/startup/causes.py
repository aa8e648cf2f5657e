"""Why no graph came, from the traces that Dynamo left. Nothing is imported for it, and any trace may be missing."""

import os
import sys
from typing import Any

_GENERATE = ' transformers\' generate() compiles only on a GPU, and with cache_implementation="static".'


def graphs_traced() -> int:
    return _loaded("torch._dynamo.utils", "counters", {}).get("stats", {}).get("unique_graphs", 0)


def likely_cause(traced_before: int) -> str:
    """`traced_before` is what `graphs_traced` gave when the pass was turned on."""
    for variable in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):
        if os.environ.get(variable) == "1":
            return f"{variable}=1 turns torch.compile off."
    if _loaded("torch._dynamo.config", "disable", False):
        return "torch._dynamo.config.disable turns torch.compile off."
    if graphs_traced() > traced_before:
        return "Most likely torch.compile was given a backend other than Inductor."
    if traced_before:
        return "Functions that were compiled before keep their code: turn it on first, or call torch.compiler.reset()."
    hint = _GENERATE if "transformers" in sys.modules else ""
    if any(_loaded("torch._dynamo.eval_frame", "cached_backends", {}).values()):
        return (
            "Most likely what torch.compile returned was never called: torch.compile(model).generate(...) runs "
            f"the model uncompiled, and model.compile() does not.{hint}"
        )
    return f"Most likely nothing called torch.compile.{hint}"


def _loaded(module: str, name: str, default: Any) -> Any:
    return getattr(sys.modules.get(module), name, default)
