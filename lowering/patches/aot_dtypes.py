"""Refuses an AOTInductor package in which one of our ops would be handed the wrong dtype.

The runtime of torch 2.11 reads a saved dtype in another numbering: float16 arrives as float32, and the op's error for
any other is only logged.
"""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from cutlass_ops.lowering.patches import is_needed, warning_if_broken
from cutlass_ops.utils.imports import after_import

_THE_FIX = Path(torch.__file__).parent / "include/torch/csrc/inductor/aoti_torch/generated_enum_converters.h"
ARE_MISREAD = is_needed("aot_dtypes") and not _THE_FIX.exists()


def apply() -> None:
    if ARE_MISREAD:
        after_import("torch._inductor.extern_node_serializer", _check_before_saving)


@warning_if_broken("aot_dtypes")
def _check_before_saving(serializer: ModuleType) -> None:
    serialize = serializer.serialize_extern_kernel_node

    def checked(call: Any) -> Any:
        namespace, _, op = call.node.target.partition("::")
        for argument in call.node.inputs if namespace == "cutlass_ops" else ():
            if argument.arg.type == "as_scalar_type":
                raise RuntimeError(
                    f"AOTInductor in torch {torch.__version__} would pass cutlass_ops.{op} the wrong {argument.name}; "
                    "use torch 2.14 or newer, or run the exported program without AOTInductor"
                )
        return serialize(call)

    vars(serializer)["serialize_extern_kernel_node"] = checked
