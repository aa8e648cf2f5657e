"""The command line: `cutlass-ops`, or `python -m cutlass_ops`."""

import typer

from cutlass_ops.discovery import modules_with

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _group() -> None:
    """GPU kernels that make unmodified PyTorch models faster."""


for _module in modules_with("command", "cutlass_ops.commands"):
    app.command(_module.__name__.rpartition(".")[2], **getattr(_module, "TYPER_OPTIONS", {}))(_module.command)


def main() -> None:
    app(prog_name="cutlass-ops")
