"""Every suite, in the order in which they run."""

from cutlass_ops.bench.suites import (
    attention,
    chat,
    formats,
    fused,
    generate,
    grouped,
    host,
    matmul,
    model,
    quantize,
    routing,
)

_ALL = (
    matmul.MATMUL, grouped.SUITE, attention.DECODE, attention.FMHA, fused.DUAL, fused.MERGED, matmul.MM, quantize.SUITE,
    formats.INT8, formats.BLOCKWISE, formats.MIXED, routing.SUITE, host.SUITE,
    model.DECODE, model.PREFILL, generate.SUITE, chat.SUITE,
)  # fmt: skip
SUITES = {suite.name: suite for suite in _ALL}
