"""QuACK 0.6.5 on a CPU."""

import torch.nn.functional as F


def rmsnorm(x, weight=None, *, eps=1e-6):
    return F.rms_norm(x, weight.shape, weight, eps)
