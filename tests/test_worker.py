import math
import os
import time

import pytest

from cutlass_ops.utils.worker import Worker, WorkerError


def test_a_worker_outlives_an_error_and_is_replaced_after_a_crash_or_a_hang():
    with Worker({"CUTLASS_OPS_KERNELS": "cute"}) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerError, match=r"^ValueError"):
            worker.call(math.sqrt, -1)
        assert worker.call(os.getpid) == first

        with pytest.raises(WorkerError, match="died with exit code 3"):
            worker.call(os._exit, 3)
        with pytest.raises(WorkerError, match=r"no answer within 0\.1 s"):
            worker.call(time.sleep, 600, timeout=0.1)
        assert worker.call(os.getenv, "CUTLASS_OPS_KERNELS") == "cute"
        last = worker.call(os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)
