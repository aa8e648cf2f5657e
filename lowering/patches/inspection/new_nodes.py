"""Shows each node as `make_fx` makes it, which is the only time that the line and the module behind it are known."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def watching_new_nodes(watch: Callable[[Node], None]) -> AbstractContextManager[Any]:
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    create_node = tracer.create_node

    def create_and_show(*args: Any, **kwargs: Any) -> Node:
        watch(node := create_node(*args, **kwargs))
        return node

    return mock.patch.object(tracer, "create_node", create_and_show)
