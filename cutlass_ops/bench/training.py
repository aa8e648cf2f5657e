"""A training step: the forward and backward passes of a language model's loss, without an optimizer."""

import dataclasses

import torch
from torch import Tensor

from cutlass_ops.bench.workload import Setup, Workload

_SAMPLES_A_GRADIENT = 2**15


class Trainer(Workload):
    """In FP8 the weights stay bf16, and torchao's rowwise recipe quantizes the operands of every matmul."""

    def __init__(self, setup: Setup, variant: str) -> None:
        super().__init__(setup, variant)
        self._model.train().requires_grad_(True)
        self._tokens = self._random_tokens(setup.capacity)

    def outputs(self, filled: int) -> Tensor:
        """A row for each weight, with a fixed sample of its gradient."""
        self._step()
        rng = torch.Generator().manual_seed(0)
        gradients = [weight.grad.flatten() for weight in self._model.parameters()]
        rows = [each[torch.randint(len(each), (_SAMPLES_A_GRADIENT,), generator=rng)] for each in gradients]
        self._model.zero_grad()
        return torch.stack(rows).to("cpu", torch.float32)

    def _step(self) -> None:
        self._model.zero_grad()
        with torch.enable_grad():
            self._forward(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss.backward()

    def _rewind(self, filled: int, steps: int) -> None:
        self._model.zero_grad()

    def _to_fp8(self, layers: torch.nn.Module) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = Float8LinearConfig.from_recipe_name("rowwise")
        convert_to_float8_training(layers, config=dataclasses.replace(recipe, emulate=self._setup.device == "cpu"))
