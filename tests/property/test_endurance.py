"""The same bits from many threads and streams at once, and from many replays of a graph."""

import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tests.helpers import bits, capture, same_bits
from tests.kernels.dry_run import launches_on
from tests.property.families import FAMILIES, ON_THIS_CARD, call_of

THREADS, ROUNDS, REPLAYS = 4, 25, 10_000


def at_once(function):
    """What it returns in each thread."""
    barrier = threading.Barrier(THREADS, timeout=60)

    def start(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def memory_in_use():
    """On the GPU as PyTorch counts it, and on the host. The driver's own count includes other processes."""
    torch.cuda.synchronize()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()), resident


@pytest.mark.parametrize("family", FAMILIES)
def test_hoppers_launchers_take_each_family(family, monkeypatch):
    monkeypatch.setattr("cutlass_ops.kernels.portable.program.run", lambda *_: None)  # a latent's projections
    with launches_on() as specs:
        call_of(family, "cpu")()

    assert specs


@pytest.mark.gpu
@pytest.mark.parametrize("family", ON_THIS_CARD)
def test_threads_on_streams_of_their_own_and_then_a_graph(cuda, family):
    """The threads come first, so that they also race to compile, to load and to record the call."""
    call = call_of(family, cuda)
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    torch.cuda.synchronize()

    def repeat(index):
        with torch.cuda.stream(streams[index]):
            return [call() for _ in range(ROUNDS)]

    results = [result for each in at_once(repeat) for result in each]
    torch.cuda.synchronize()
    wanted = call()

    assert not any(x.float().isnan().any() for x in wanted)
    assert sum(count_differences(result, wanted) for result in results) == 0
    assert not is_in_torch_dispatch_mode()
    del results
    assert_replays_repeat(call, wanted)


def count_differences(results, wanted):
    return sum((bits(result) != bits(each)).any().long() for result, each in zip(results, wanted, strict=True))


def assert_replays_repeat(call, wanted):
    """Each replay is compared within the graph, which then spoils the result for the next."""
    tally = torch.zeros(2, dtype=torch.int64, device="cuda")

    def step():
        results = call()
        tally[0].add_(count_differences(results, wanted))
        tally[1].add_(1)
        for result in results:
            bits(result).fill_(1)

    graph, _ = capture(step)
    graph.replay()
    tally.zero_()
    gc.collect()
    on_gpu, on_host = memory_in_use()
    for _ in range(REPLAYS):
        graph.replay()
    on_gpu_after, on_host_after = memory_in_use()

    assert tally.tolist() == [0, REPLAYS]
    assert on_gpu_after == on_gpu
    assert on_host_after - on_host < 32 * 2**20


@pytest.mark.parametrize("family", ["scaled_mm-split-k", "grouped_mm-gather-few-rows", "decode_attention-paged"])
def test_threads_on_the_references(family):
    call = call_of(family, "cpu")

    assert all(same_bits(result, call()) for result in at_once(lambda _: call()))
