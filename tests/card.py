"""The GPU that the tests run on, and the family of kernels that they test there. Both are fixed at start-up."""

import pytest
import torch

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import dispatch, table
from cutlass_ops.kernels.runtime.target import target_of

CARD = target_of(torch.device("cuda")) if torch.cuda.is_available() else None
IS_SUPPORTED = CARD is not None and table.PORTABLE.serves(CARD.arch)


def _family():
    if settings.kernels() != "auto":
        return settings.kernels()
    return dispatch.best_family(CARD) if CARD else "cute"


FAMILY = _family()
RUNS_HOPPER_KERNELS = IS_SUPPORTED and table.HOPPER.serves(CARD.arch) and FAMILY == "cute"

on_hopper_tensor_cores = pytest.mark.skipif(
    CARD is None or CARD.arch != "sm90", reason="needs a Hopper GPU, whose tensor cores lose small FP8 terms"
)
