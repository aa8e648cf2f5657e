"""What the kernel of a gated delta-net's decode step is asked to do."""

from typing import NamedTuple

from torch import Tensor

MAX_HEAD_SIZE = 256
MAX_TAPS = 16


class StepRequest(NamedTuple):
    """The tensors are those of `ops.gated_delta_step`."""

    out: Tensor
    x: Tensor
    conv_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    state: Tensor
    dt: Tensor
    dt_bias: Tensor
    a_log: Tensor
    beta: Tensor
    gate: Tensor
    norm_weight: Tensor
    scale: float
    eps: float
    qk_eps: float
