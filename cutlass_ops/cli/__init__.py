"""The command line: `cutlass-ops`, or `python -m cutlass_ops`."""

import typer

from cutlass_ops.cli import bench, doctor, explain, serve, tune, warm

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _group() -> None:
    """GPU kernels that make unmodified PyTorch models faster."""


_PASS_OPTIONS_ON = {"ignore_unknown_options": True}  # to the user's script

app.command("bench")(bench.command)
app.command("doctor")(doctor.command)
app.command("explain", context_settings=_PASS_OPTIONS_ON)(explain.command)
app.command("serve", context_settings=_PASS_OPTIONS_ON | {"allow_extra_args": True}, add_help_option=False)(
    serve.command
)
app.command("tune", context_settings=_PASS_OPTIONS_ON)(tune.command)
app.command("warm")(warm.command)


def main() -> None:
    app(prog_name="cutlass-ops")
