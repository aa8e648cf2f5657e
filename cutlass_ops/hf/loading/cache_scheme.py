"""A checkpoint's own wish for an FP8 cache."""

import logging
import re
from collections.abc import Sequence

from transformers.modeling_utils import load_state_dict

from cutlass_ops.hf.loading.settings import Settings

log = logging.getLogger("cutlass_ops")

SCALE_NAME = r"\.([kv]_scale|kv_scale|[kv]_proj\.output_scale)$"
# A scale is its tensor's largest value over 448. Within these, e4m3 without it neither saturates nor loses more.
_LEAST, _MOST = 2.0**-11, 1.0


def wanted_cache(settings: Settings, files: Sequence[str]) -> str | None:
    """Returns "fp8" if the checkpoint has a scheme for such a cache, and ours is as good. Else it says why not."""
    if not (scheme := settings.get("kv_cache_scheme")):
        return None
    if not isinstance(scheme, str):  # AutoFP8 only says "static".
        described = Settings(scheme, "kv_cache_scheme")
        if (described.word("type", default="int"), described.number("num_bits", default=8)) != ("float", 8):
            log.warning("The checkpoint has a scheme for a cache that is not in FP8. The cache stays in 16 bits.")
            return None
    for file in files:
        for name, scale in load_state_dict(file).items():
            if re.search(SCALE_NAME, name) and not ((scale.float() >= _LEAST) & (scale.float() <= _MOST)).all():
                log.warning("By %s, the cache does not fit FP8 without scales. It stays in 16 bits.", name)
                return None
    return "fp8"
