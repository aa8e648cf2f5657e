"""Every suite, in the order in which they run."""

from cutlass_ops.bench import attention, grouped, host, matmul, model, prefill, routing

SUITES = {module.SUITE.name: module.SUITE for module in (matmul, grouped, attention, routing, host, model, prefill)}
