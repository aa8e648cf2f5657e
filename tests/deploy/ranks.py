"""Runs a function on several gloo ranks, which meet in a file and talk over loopback."""

import datetime
import math
import multiprocessing
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.lowering.helpers import without_codegen


def on_ranks(function, *args, shape=(2,)):
    """Calls `function(mesh, *args)` on each. The first failure ends them all, and is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        _in_processes(math.prod(shape), _rank, folder, shape, function, args)


def torchrun(script, logs):
    """Runs the script on two ranks, with no C++ compiled, and returns what the first printed."""
    _in_processes(1, _torchrun, str(script), str(logs))
    (output,) = logs.glob("*/*/0/stdout.log")
    return output.read_text()


def _in_processes(count, function, *args):
    # The imports take longer than the checks, so all are forked from one process that has done them.
    # DTensor comes after our package, which has to notice it.
    modules = ["cutlass_ops", "tests.deploy.sharded_checks", "cutlass_ops.lowering.backend"]
    multiprocessing.set_forkserver_preload(modules)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # A process that has seen a GPU cannot be forked.
        torch.multiprocessing.start_processes(_on_the_cpu, (function, args), count, start_method="forkserver")


def _on_the_cpu(index, function, args):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUTLASS_OPS_ROUTE": "always"}
    os.environ.pop("CUTLASS_OPS_KERNELS", None)
    torch.set_num_threads(1)
    function(index, *args)


def _torchrun(_, script, logs):
    from torch.distributed import run

    del os.environ["CUTLASS_OPS_ROUTE"]
    options = "--standalone --local-addr=127.0.0.1 --nproc-per-node=2 --start-method=fork --run-path --redirects=1"
    with without_codegen():
        run.main([*options.split(), f"--log-dir={logs}", script])


def _rank(rank, folder, shape, function, args):
    patience = datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, math.prod(shape), rank)
    function(init_device_mesh("cpu", shape), *args)
    dist.barrier()
    dist.destroy_process_group()
