"""Every suite, in the order in which they run."""

from cutlass_ops.bench.suites import (
    attention,
    chat,
    checkpoints,
    formats,
    fused,
    generate,
    grouped,
    host,
    large,
    latent,
    layer,
    matmul,
    model,
    packed,
    quantize,
    routing,
    serving,
    step,
)

_ALL = (
    matmul.MATMUL, grouped.SUITE, attention.DECODE, attention.FMHA, fused.DUAL, fused.MERGED, matmul.MM, quantize.SUITE,
    latent.SUITE, formats.INT8, formats.BLOCKWISE, formats.MIXED, packed.SUITE, large.SUITE, layer.SUITE, routing.SUITE,
    host.SUITE, model.DECODE, model.PREFILL, generate.SUITE, step.SUITE, chat.SUITE, checkpoints.SUITE, serving.SUITE,
)  # fmt: skip
SUITES = {suite.name: suite for suite in _ALL}
