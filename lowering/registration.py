"""Makes the name "cutlass_ops" known to torch.compile without importing the compiler, which takes seconds."""

from importlib.metadata import EntryPoint

from cutlass_ops.utils.imports import after_import

# The same as in pyproject.toml, for a checkout that was never installed.
ENTRY_POINT = EntryPoint("cutlass_ops", "cutlass_ops.lowering.backend:backend", "torch_dynamo_backends")


def register_backend() -> None:
    # Not dynamo's `register_backend`: loading the installed entry point imports this package, then calls that
    # function itself, and a second call with the same name raises.
    after_import(
        "torch._dynamo.backends.registry",
        lambda registry: registry._BACKENDS.setdefault(ENTRY_POINT.name, ENTRY_POINT),
    )
