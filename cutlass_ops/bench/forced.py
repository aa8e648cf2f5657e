"""The family of kernels that is timed."""

import torch

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import target_of


def forced() -> dict[str, str]:
    """With this, no op hands off to PyTorch. The kernels are those that are forced here, else the card's best."""
    family = settings.kernels()
    if family not in ("cute", "triton"):
        card = target_of(torch.device("cuda")) if torch.cuda.is_available() else None
        family = dispatch.best_family(card) if card else "cute"
    return {"CUTLASS_OPS_KERNELS": family}
