"""Lets dynamo trace `torch.tensor(..., device="meta")`, which escapes the fake mode and fails whatever reads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import utils as dynamo_utils


@contextmanager
def meta_constants_traced() -> Iterator[None]:
    run_node = dynamo_utils.run_node

    def run_as_fake(tracer: Any, node: fx.Node, *others: Any) -> Any:
        result = run_node(tracer, node, *others)
        if node.target in (torch.tensor, torch.as_tensor) and type(result) is Tensor and result.is_meta:
            return torch.empty(result.shape, dtype=result.dtype, device="meta")
        return result

    with mock.patch.object(dynamo_utils, "run_node", run_as_fake):
        yield
