"""The file of results is the user's data."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import cutlass_ops
from cutlass_ops.kernels.runtime import tuned, tuning_file
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.tuning_file import CONFIGS, TuningFileError
from tests.lowering.helpers import half, only_reason, run_pass
from tests.tuning import every_term

SAMPLE = Path(__file__).parent / "samples" / "v1.json"  # Never regenerate it: users have files like it.
H100 = Target("sm90", 132, "NVIDIA H100 80GB HBM3")


@pytest.fixture
def path():
    tuning_file.folder().mkdir()
    return Path(shutil.copyfile(SAMPLE, tuning_file.folder() / "sm90-132-nvidia-h100-80gb-hbm3.json"))


def entry(number, choice="a"):
    return {"for": {"number": number}, "choice": choice}


def test_a_file_in_format_1_steers_calls_and_graphs(card, path, monkeypatch, caplog):
    q, k = half(2, 4, 1, 64), half(2, 2, 512, 64)

    cutlass_ops.mm(half(16, 1024), half(64, 1024).T)
    cutlass_ops.decode_attention(q, k, k)
    cutlass_ops.grouped_mm(half(64, 128), half(4, 64, 128).mT, torch.tensor([8, 16, 40, 64], dtype=torch.int32))
    _, report = run_pass(torch.nn.functional.linear, half(16, 1024), half(64, 1024))
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    cutlass_ops.mm(half(16, 1024), half(64, 1024).T)

    assert card.launched == [each["choice"] for each in json.loads(SAMPLE.read_text())["configs"]]
    assert only_reason(report) == "tuning found stock faster on this card: 4.0 µs against our 10.0 µs"
    assert "passed over" not in caplog.text and path.read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_format_1_is_migrated_for_every_term_and_form(card, path, monkeypatch, caplog, is_rewritten):
    sample, card.computes = shutil.copyfile(SAMPLE.with_name("v1-every-term.json"), path), False
    choices = [each["choice"] for each in json.loads(sample.read_text())["configs"]]
    if is_rewritten:
        tuning_file.write(H100, CONFIGS, entry(1))

    for family in ("cute", "triton"):
        monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
        for call in every_term.CALLS:
            call()

    # A config is named before its stages are fitted to what the call keeps in shared memory.
    launched, chosen = ([re.sub(r"(\d+x\d+)x\d+(?=_swap)", r"\1", x) for x in xs] for xs in (card.launched, choices))
    assert launched == chosen and "passed over" not in caplog.text


def test_adding_keeps_all_else(path, caplog):
    document = json.loads(path.read_text()) | {"note": "mine"}
    document["configs"].insert(0, {"for": "nothing"})
    path.write_text(json.dumps(document))
    path.chmod(0o640)

    for choice in "ab":
        tuning_file.write(H100, CONFIGS, entry(1, choice))

    written = json.loads(path.read_text())
    assert written | {"configs": None} == document | {"format": 2, "configs": None}
    assert written["configs"][0] == {"for": "nothing"} and written["configs"][-1] == entry(1, "b")
    for old, new in zip(document["configs"], written["configs"][:-1], strict=True):
        assert old | {"for": None} == new | {"for": None}
    assert path.stat().st_mode & 0o777 == 0o640
    assert len(tuned.entries(H100, CONFIGS)) == len(document["configs"])
    assert f"Entry 1 of the configs in {path} is damaged" in caplog.text


def test_a_link_is_followed(path, tmp_path):
    path.symlink_to(elsewhere := path.rename(tmp_path / "kept.json"))

    tuning_file.write(H100, CONFIGS, entry(1))

    assert path.is_symlink() and entry(1) in json.loads(elsewhere.read_text())["configs"]


def test_writers_at_once_lose_nothing():
    """The lock is on an open file, so threads contend for it as processes do."""
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: tuning_file.write(H100, CONFIGS, entry(number)), range(24)))

    assert sorted(each["for"]["number"] for each in tuned.entries(H100, CONFIGS).values()) == list(range(24))


def test_another_processs_results_are_merged(path):
    known = len(tuned.entries(H100, CONFIGS))
    tuning_file.write(H100, CONFIGS, entry(1))

    assert tuned.keep(H100, CONFIGS, entry(2))
    cutlass_ops.tuning.reload()
    assert len(tuned.entries(H100, CONFIGS)) == known + 2


def test_a_lock_that_is_never_released_hangs_nothing(path, monkeypatch):
    monkeypatch.setattr(tuning_file, "_LOCK_SECONDS", 0.1)

    with FileLock(path.with_suffix(".lock")), pytest.raises(TuningFileError, match=r"lock .* could not be acquired"):
        tuning_file.write(H100, CONFIGS, entry(1))
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_a_full_disk_leaves_the_file_as_it_was(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", fail)

    with pytest.raises(TuningFileError, match=f"cannot write {path} .No space left"):
        tuning_file.write(H100, CONFIGS, entry(1))
    assert path.read_bytes() == SAMPLE.read_bytes()
    assert {each.suffix for each in path.parent.iterdir()} <= {".json", ".lock"}


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[:200], "is damaged (not JSON"),
        (lambda text: "", "is damaged (not JSON"),
        (lambda text: "[]", "is damaged (it names no format)"),
        (lambda text: text.replace('"routes"', '"roots"'), "is damaged (it needs the lists configs and routes)"),
        (lambda text: text.replace("132", '"132"', 1), "is damaged (its card needs"),
        (lambda text: text.replace('"format": 1', '"format": 3'), "is in format 3, and this cutlass-ops knows"),
        (lambda text: text.replace("H100", "H200"), "has the results of another card; it must be named sm90-132"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(card, tune, path, caplog, change, message):
    path.write_text(text := change(path.read_text()))

    cutlass_ops.decode_attention(half(2, 4, 1, 64), k := half(2, 2, 512, 64), k)
    assert card.launched == ["default"] and f"{path} {message}" in caplog.text
    assert not tuned.keep(H100, CONFIGS, entry(1))
    result = tune("mm m=1 n=8 k=8")
    assert result.exit_code == 2 and f"{path} {message}" in result.output
    assert path.read_text() == text and not card.timings


def test_a_card_that_is_spelled_otherwise_is_another(path):
    path.write_text(text := path.read_text().replace("NVIDIA", "Nvidia"))

    with pytest.raises(TuningFileError, match="is for 'Nvidia H100"):
        tuning_file.write(H100, CONFIGS, entry(1))
    assert path.read_text() == text


def test_a_read_only_file_is_used_and_left_alone(card, tune, path, caplog):
    path.chmod(0o444)

    assert tuned.entries(H100, CONFIGS) and not tuned.keep(H100, CONFIGS, entry(1))
    assert f"{path} is read-only" in caplog.text
    result = tune("mm m=1 n=8 k=8")
    assert result.exit_code == 2 and f"{path} is read-only" in result.output
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_a_folder_that_cannot_be_made_is_named(card, tune):
    tuning_file.folder().write_text("a file")

    result = tune("mm m=1 n=8 k=8")

    assert result.exit_code == 2 and f"cannot write {tuning_file.folder()}" in result.output
    assert tuned.cards() == []
