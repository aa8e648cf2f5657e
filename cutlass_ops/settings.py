"""The environment variables that steer the library. Each is read when it is needed, never remembered."""

import os
import tempfile
from pathlib import Path

ROUTES = ("auto", "always", "never")
KERNEL_FAMILIES = ("auto", "cute", "triton", "reference")
SWITCHES = (
    "scaled_mm",
    "grouped_mm",
    "decode_attention",
    "attention",
    "latent_attention",
    "mm",
    "mixed_mm",
    "dual_mm",
    "merged_mm",
    "quantize",
    "norm",
    "shared_inputs",
    "matmul_prologue",
    "attention_prologue",
    "mask_plan",
    "router",
    "expert_combine",
    "expert_einsum",
    "dense_experts",
    "delta_net",
    "small_kernels",
    "streaming",
    "dependent_launch",
    "unwrapping",
)


def route() -> str:
    """Returns where compiled graphs use our ops: where they are faster, wherever they are correct, or nowhere."""
    return _one_of("CUTLASS_OPS_ROUTE", ROUTES)


def kernels() -> str:
    """Returns the family of kernels that runs our ops. A forced family never hands off to another."""
    # Every eager call asks, and `os.environ.get` takes a microsecond to find a variable unset.
    is_set = b"CUTLASS_OPS_KERNELS" in os.environ._data  # type: ignore[attr-defined]
    return _one_of("CUTLASS_OPS_KERNELS", KERNEL_FAMILIES) if is_set else KERNEL_FAMILIES[0]


def disabled() -> tuple[str, ...]:
    """Returns the rewrites and fusions that compiled graphs must do without, in a fixed order."""
    names = {name.strip() for name in os.environ.get("CUTLASS_OPS_DISABLE", "").split(",")} - {""}
    if unknown := sorted(names.difference(SWITCHES)):
        raise ValueError(f"CUTLASS_OPS_DISABLE names {unknown[0]!r}; each name must be one of {', '.join(SWITCHES)}")
    return tuple(name for name in SWITCHES if name in names)


def check() -> bool:
    """Whether compiled graphs run each rewrite beside the stock ops that it replaced."""
    return _one_of("CUTLASS_OPS_CHECK", ("0", "1")) == "1"


def cache_dir() -> Path:
    """Returns the folder for compiled kernels. It holds loadable code, so the default is private to the user."""
    if chosen := os.environ.get("CUTLASS_OPS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cutlass_ops"


def why_cache_unwritable() -> str | None:
    """Creates the cache folder, and returns the reason if it cannot be written."""
    folder = cache_dir()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder} ({error.strerror}); set CUTLASS_OPS_CACHE_DIR"
    return None


def _one_of(variable: str, accepted: tuple[str, ...]) -> str:
    value = os.environ.get(variable) or accepted[0]
    if value not in accepted:
        raise ValueError(f"{variable} is {value!r}; it must be one of {', '.join(accepted)}")
    return value
