"""Every suite, in the order in which they run."""

from cutlass_ops.bench import (
    attention,
    blockwise,
    dual,
    fmha,
    generate,
    grouped,
    host,
    int8,
    matmul,
    merged,
    mixed,
    mm,
    model,
    prefill,
    quantize,
    routing,
)

_MODULES = (
    matmul,
    grouped,
    attention,
    fmha,
    dual,
    merged,
    mm,
    quantize,
    int8,
    blockwise,
    mixed,
    routing,
    host,
    model,
    prefill,
    generate,
)
SUITES = {module.SUITE.name: module.SUITE for module in _MODULES}
