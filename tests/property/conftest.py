import os

import pytest
import torch


@pytest.fixture(autouse=True)
def worker_ends_with_its_context():
    """After a kernel's fault, a worker would take all the tests that are left and fail them. xdist starts a new one."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
