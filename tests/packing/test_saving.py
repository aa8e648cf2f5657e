"""A `PackedWeight` as data that users keep. The files in samples/ are of format version 1, and are never rewritten."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import cutlass_ops
from cutlass_ops import MixedLinear, PackedWeight
from tests.helpers import FP16, FP32, assert_matches, assert_refused, blank, case_name, same_bits
from tests.mixed import FORMATS, exact_weight, mixed_inputs, mixed_oracle, packed

SAMPLES = Path(__file__).parent / "samples"
N, K = 24, 160


def sample_contents(bits):
    """`q`, `scales`, `zeros` and the permutation of a sample, from formulas that no random generator can change."""
    row, column, group = torch.arange(K)[:, None], torch.arange(N), torch.arange(K // 32)[:, None]
    values = (row * 7 + column * 13 + row * column // 5) % 2**bits
    scales, zeros = (1 + (group * 3 + column) % 11) / 1024, (group * 5 + column) % 17
    if bits == 4:
        return values.to(torch.uint8), scales.half(), zeros.short(), (torch.arange(K) * 27 % K).int()
    return (values - 128).to(torch.int8), scales.float(), zeros.short() - 8, None


def assert_same(weight, other):
    ours, theirs = weight.state_dict(), other.state_dict()
    assert list(ours) == list(theirs)
    assert all(same_bits(ours[name].cpu(), theirs[name].cpu()) for name in ours)


def through_torch_save(value, **how):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **how)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def weight_of(options, device="cpu"):
    return packed(mixed_inputs(0, N, 256, device, **options))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_the_saved_samples_still_load_and_run(device, bits, suffix):
    path = SAMPLES / f"v1_int{bits}.{suffix}"
    weight = torch.load(path) if suffix == "pt" else PackedWeight.from_state_dict(safetensors.torch.load_file(path))
    q, scales, zeros, permutation = sample_contents(bits)
    order = slice(None) if permutation is None else permutation.long()
    assert same_bits(weight.unpack(), q)
    assert torch.equal(weight.dequantize()[order].double(), exact_weight(q[order], scales, zeros))
    a = mixed_inputs(7, N, K, "cpu", group=None)["a"]
    out = cutlass_ops.mixed_mm(a.to(device), weight.to(device))
    assert_matches(out, mixed_oracle(a[:, order], q[order], scales, bits, zeros))


def test_importing_the_package_is_all_that_torch_load_needs():
    script = f"import torch, cutlass_ops; print(torch.load({str(SAMPLES / 'v1_int4.pt')!r}, weights_only=True).bits)"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == "4", done.stderr


ROUND_TRIPS = {
    "torch.save": through_torch_save,
    "state_dict": lambda weight: PackedWeight.from_state_dict(through_torch_save(weight.state_dict(prefix="w.")), "w."),
    "safetensors": lambda weight: PackedWeight.from_state_dict(through_safetensors(weight.state_dict())),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("options", [FORMATS[0], FORMATS[2], FORMATS[8]], ids=case_name)
@pytest.mark.parametrize("trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_round_trips(device, options, trip):
    weight = weight_of(options, device)
    back = trip(weight)
    assert_same(back, weight)
    assert back.data.data_ptr() != weight.data.data_ptr()


def test_to_returns_the_moved_weight_and_leaves_this_one(device):
    weight = weight_of(FORMATS[1])
    for moved in (weight.to("meta"), through_torch_save(weight, map_location="meta")):
        assert {tensor.device.type for tensor in moved.buffers()} == {"meta"}
    there = weight.cuda() if device == "cuda" else weight.to(device)
    assert (weight.device.type, there.device.type, there.cpu().device.type) == ("cpu", device, "cpu")
    assert_same(there.cpu(), weight)


CASTS = {
    "half": lambda module, device: module.to(device).half(),
    "double": lambda module, device: module.to(device).double(),
    "to": lambda module, device: module.to(device, torch.bfloat16),
    "type": lambda module, device: module.to(device).type(FP16),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_no_cast_changes_it(device, cast):
    weight = weight_of(FORMATS[2])
    holder = torch.nn.ModuleDict({"weight": copy.deepcopy(weight)})
    for result in (cast(holder, device)["weight"], cast(copy.deepcopy(weight), device)):
        assert result.device.type == device
        assert_same(result, weight)


@pytest.mark.parametrize("how", ["copy", "assign", "to_empty"])
def test_a_fresh_module_takes_the_format_of_what_it_loads(device, how):
    layer = MixedLinear(256, N, bias=False, device=device if how == "copy" else "meta")
    if how == "to_empty":
        layer.to_empty(device=device)
    for options in FORMATS:
        saved = MixedLinear.from_packed(weight_of(options))
        layer.load_state_dict(through_safetensors(saved.state_dict()), assign=how == "assign")
        assert_same(layer.weight, saved.weight)
        assert layer.weight.device.type == ("cpu" if how == "assign" else device)


def test_loading_the_same_format_keeps_the_addresses():
    weight, new = weight_of(FORMATS[1]), weight_of(FORMATS[1] | dict(seed=1))
    addresses = [tensor.data_ptr() for tensor in weight.buffers()]
    weight.load_state_dict(new.state_dict())
    assert_same(weight, new)
    assert [tensor.data_ptr() for tensor in weight.buffers()] == addresses


def test_loading_reports_other_sizes_and_other_keys():
    state = weight_of(FORMATS[0]).state_dict(prefix="weight.")
    with pytest.raises(RuntimeError, match=r"size mismatch for weight.data: .+\[256, 24\].+\[255, 24\]"):
        MixedLinear(255, N, bias=False).load_state_dict(state)
    layer = MixedLinear(256, N, bias=False)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight.header", "weight.data", "weight.scales"]
    assert layer.load_state_dict(state | {"weight.x": blank(FP32)}, strict=False).unexpected_keys == ["weight.x"]


def test_an_unknown_version_is_refused_on_every_way_in():
    weight = weight_of(FORMATS[0])
    weight.version = 3
    longer = weight.state_dict() | {"header": torch.tensor([3] + [0] * 20, dtype=torch.int32)}
    for load in (*ROUND_TRIPS.values(), lambda _: weight_of(FORMATS[0]).load_state_dict(longer)):
        with pytest.raises(ValueError, match="header has the unknown format version 3; it must be 1 or 2"):
            load(weight)


@pytest.mark.parametrize(
    "name, error, damage",
    [
        ("header", ValueError, None),
        ("header", TypeError, torch.Tensor.half),
        ("header", ValueError, lambda x: x[:-1]),
        ("data", ValueError, None),
        ("data", TypeError, torch.Tensor.float),
        ("data", ValueError, lambda x: x[:1]),
        ("scales", ValueError, lambda x: x[:, :-1]),
        ("zeros", ValueError, None),
        ("zeros", ValueError, lambda x: x + 1),
        ("permutation", ValueError, None),
        ("permutation", ValueError, lambda x: x + 1),
        ("permutation", ValueError, lambda x: x // 2),
    ],
)
def test_a_damaged_state_is_refused(name, error, damage):
    state = safetensors.torch.load_file(SAMPLES / "v1_int4.safetensors")
    tensor = state.pop(name)
    if damage is not None:
        state[name] = damage(tensor)
    assert_refused(PackedWeight.from_state_dict, dict(state=state), name, error)
