"""The gated delta rule against transformers' own: the reference, the kernel in Triton's interpreter, and on a GPU."""

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from cutlass_ops.ops.delta_rule import delta_rule
from tests.portable.interpreter import interpreted


def check(device, tokens, counts, key_heads, heads, key_size, value_size, repeats=False, exact=True):
    """Padding holds NaN, which must reach neither an output nor a state."""
    torch.manual_seed(0)
    batch = len(counts)
    q, k = torch.nn.functional.normalize(torch.randn(2, batch, tokens, key_heads, key_size, device=device), dim=-1)
    v = torch.randn(batch, tokens, heads, value_size, device=device)
    g, beta = -torch.rand(batch, tokens, heads, device=device) / 8, torch.rand(batch, tokens, heads, device=device)
    if repeats:
        k[:], g[:], beta[:] = k[:, :1].clone(), 0, 1
    state = torch.randn(batch, heads, key_size, value_size, device=device)
    for row, count in enumerate(counts):
        for x in (q, k, v, g, beta):
            x[row, : tokens - count] = torch.nan
    lengths = torch.tensor(counts, dtype=torch.int32, device=device)
    out, after = delta_rule(q * key_size**-0.5, k, v, g, beta, lengths, state, exact)

    q, k = (x.repeat_interleave(heads // key_heads, 2) for x in (q, k))
    for row, count in enumerate(counts):
        *real, own_g, own_beta = (x[row : row + 1, tokens - count :] for x in (q, k, v, g, beta))
        want, last = torch_recurrent_gated_delta_rule(
            *real, g=own_g, beta=own_beta, initial_state=state[row : row + 1], output_final_state=True
        )
        assert not out[row, : tokens - count].any()
        for ours, theirs in ((out[row, tokens - count :], want[0]), (after[row], last[0])):
            if exact:
                torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
            else:  # In the worst row, it is less than the rounding of a result to bf16.
                assert ((ours - theirs).norm(dim=-1) <= 2**-9 * theirs.norm(dim=-1)).all()


def test_odd_sizes_shared_keys_and_padding(device):
    check(device, 9, (9, 0, 4), 2, 6, 24, 20)


def test_the_kernel_in_the_interpreter():
    interpreted(check, "cpu", 70, (70, 0, 32), 1, 2, 12, 10)


def test_one_key_again_and_again(device):
    check(device, 64, (64,), 1, 1, 16, 16, repeats=True)


def test_one_key_again_and_again_in_the_interpreter():
    interpreted(check, "cpu", 64, (64,), 1, 1, 16, 16, True)


def test_in_tf32_in_the_interpreter():
    interpreted(check, "cpu", 70, (70,), 1, 1, 128, 64, False, False)


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [True, False])
def test_a_long_prompt_at_a_models_sizes(cuda, exact):
    check(cuda, 700, (700, 333), 16, 32, 128, 128, exact=exact)
