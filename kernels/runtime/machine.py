"""The driver and the packages that kernels need. Nothing here imports a compiler or starts a CUDA context."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os

DSL_DRIVER = (12, 9)  # the oldest CUDA version of a driver that the DSL supports


def why_no_dsl() -> str | None:
    return why_driver_is_too_old() if has_dsl() else "nvidia-cutlass-dsl or apache-tvm-ffi is not installed"


def has_dsl() -> bool:
    return is_installed("cutlass") and is_installed("tvm_ffi")


def why_driver_is_too_old() -> str | None:
    if (found := driver_cuda()) and found < DSL_DRIVER:
        return f"the driver supports CUDA {dotted(found)}, and nvidia-cutlass-dsl needs {dotted(DSL_DRIVER)}"
    return None


def why_no_triton() -> str | None:
    return None if is_installed("triton") else "triton is not installed"


def interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@functools.cache
def driver_cuda() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


@functools.cache
def driver() -> str | None:
    """Returns the driver's version, such as "580.65.06 (CUDA 13.0)", or None without a driver."""
    cuda = driver_cuda()
    return cuda and f"{_driver_release() or 'unknown release'} (CUDA {dotted(cuda)})"


def _driver_release() -> str | None:
    release = ctypes.create_string_buffer(96)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(release, len(release))
            nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return None
    return release.value.decode()
