"""`transformers serve`, with every model that it loads optimized."""

from collections.abc import Sequence
from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from cutlass_ops.hf.optimization import optimize

_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Loader: Any = getattr(model_manager, _LOADER)


class OptimizingLoader(_Loader):
    """Newer releases pickle it, and load the model in a process of its own."""

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super()._load_model(*args, **kwargs)
        typer.echo(optimize(model), err=True)
        return model


def serve(arguments: Sequence[str]) -> None:
    """Runs the server until it is stopped. The arguments are those of `transformers serve`."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(Serve)
    setattr(model_manager, _LOADER, OptimizingLoader)
    app(list(arguments), prog_name="cutlass-ops serve")
