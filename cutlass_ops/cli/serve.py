"""`cutlass-ops serve`."""

from importlib.util import find_spec

import typer

from cutlass_ops.cli.shared import refuse_bad_settings, stop

_NEEDED = ("transformers", "accelerate", "fastapi", "openai", "uvicorn")


def command(context: typer.Context) -> None:
    """Runs `transformers serve`, with its arguments, and optimizes each model that it loads."""
    refuse_bad_settings()
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        stop(f"transformers' server needs more packages: pip install {' '.join(missing)}")
    from cutlass_ops.hf.batching.server import serve

    serve(context.args)
