"""MXFP4, of the OCP's microscaling formats: e2m1 values, with a power of two for each 32."""

from cutlass_ops.kernels.gemm.formats.encoding import E8M0, Encoding

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_MAGNITUDES, *(-x for x in _MAGNITUDES))
MAX_EXPONENT = 32  # of a scale. Hopper folds the scale into the step that makes bf16 of e2m1, which limits it.

MXFP4 = Encoding("mxfp4", "e2m1", bits=(4,), groups=(32,), scales=(E8M0,), values=E2M1)
