"""Replaces SDPA for a trace on a GPU that is not there. With no driver, it would always take its math backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor


def sdpa_replaced_by(attention: Callable[..., Tensor]) -> AbstractContextManager[Any]:
    return mock.patch.object(F, "scaled_dot_product_attention", attention)
