"""Answers Inductor's questions about the GPU, so that it writes a target's kernels on a machine with no driver."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton

from cutlass_ops.kernels.runtime.target import Target


@contextmanager
def fake_driver(target: Target, terabytes_a_second: float) -> Iterator[None]:
    major, minor = divmod(int(target.arch.removeprefix("sm")), 10)
    card = SimpleNamespace(
        name=target.name,
        gcnArchName=target.name,
        major=major,
        minor=minor,
        multi_processor_count=target.sm_count,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        memory_bus_width=4000,  # With the clock in kHz, transformers chooses how to run experts.
        memory_clock_rate=round(terabytes_a_second * 1e6),
    )
    answers = [
        (torch.cuda, "get_device_properties", card),
        (torch.cuda, "get_device_capability", (major, minor)),
        (torch.cuda, "get_device_name", target.name),
        (torch.cuda, "current_device", 0),
        (torch.cuda, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", card),
        (CudaInterface, "current_device", 0),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface.Worker, "get_device_properties", card),
        (scheduler, "has_triton", True),
        (_triton, "triton_hash_with_backend", "NO_DRIVER"),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answer)))
        stack.callback(DeviceProperties.create.cache_clear)
        yield
