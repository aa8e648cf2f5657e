"""Our attention against eager, on the architectures of transformers.

A sample runs by default. CUTLASS_OPS_ARCHITECTURES=all takes every causal one, in a few minutes.
"""

import os

import pytest
import torch

from cutlass_ops.hf.attention import attention_forward
from tests.hf.architectures import CALLS, KINDS, eager_logits, small_model
from tests.hf.helpers import row_error

SAMPLE = [
    "gemma4_text",  # Its last layers drop queries, and read an earlier layer's keys.
    "olmoe",  # It passes on a window that its mask ignores.
    "deepseek_v32",  # It selects keys by their indices.
]
# On these, transformers' own attentions disagree, and eager is the one that sees later tokens.
JUDGED_BY_SDPA = [
    "recurrent_gemma",  # Its recurrence reads the padding, for which eager gives the mean of all values.
    "moshi",  # In transformers 5.17, it makes no causal mask unless it is given a padding mask.
]
IS_SWEEP = os.environ.get("CUTLASS_OPS_ARCHITECTURES") == "all"


def in_both_precisions(module, query, key, value, *args, **kwargs):
    """Only fp32 is exact enough to judge a whole model by. So each call also runs in fp16, which takes our ops."""
    halves = [x.half() for x in (query, key, value)]
    rounded = attention_forward(module, *(x.float() for x in halves), *args, **kwargs)[0]
    on_ops = attention_forward(module, *halves, *args, **kwargs)[0]
    assert (on_ops - rounded).abs().max() <= 2**-6 * rounded.abs().max()
    return attention_forward(module, query, key, value, *args, **kwargs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS if IS_SWEEP else SAMPLE)
def test_logits_are_eagers(kind, monkeypatch):
    try:
        model = small_model(kind)
        if kind in JUDGED_BY_SDPA:
            model.set_attn_implementation("sdpa")
        expected = eager_logits(model)
        assert expected, "no call works with eager attention"
    except Exception as error:
        if kind in SAMPLE:
            raise
        pytest.skip(f"cannot be built small: {error!r:.100}")

    monkeypatch.setattr("cutlass_ops.hf.attention.attention_forward", in_both_precisions)
    model.config._attn_implementation = "cutlass_ops"  # As loading sets it. The setter would skip some models.
    errors = {}
    for name, logits in expected.items():
        try:
            with torch.no_grad():
                errors[name] = row_error(CALLS[name](model), logits)
        except ValueError as error:
            if kind in SAMPLE or 'attn_implementation="cutlass_ops"' not in str(error):
                raise
            pytest.skip(f"refused: {error}")
    assert not {name: error for name, error in errors.items() if not error < 1e-3}
