"""The fingerprint follows every byte of a model, and a large file is read only once."""

import hashlib
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from engine.checkpoint import fingerprint as hashing
from engine.checkpoint.fingerprint import file_hash, fingerprint, sampled_fingerprint
from engine.checkpoint.source import ModelSource
from engine.errors import ModelError
from engine.files import ModelFiles
from tests.conftest import SMOL

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Files count as settled at once: `edit` waits for the clock itself."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "_CLOCK_STEP_NS", -1)
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The names of the safetensors that have been read whole."""
    names, read = [], hashing._read_hash

    def counted(path):
        if path.suffix == ".safetensors":
            names.append(path.name)
        return read(path)

    monkeypatch.setattr(hashing, "_read_hash", counted)
    return names


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({"w": torch.arange(100_000.0)}, folder / WEIGHTS)
    return folder


def of(folder, adapter=None, tensors=None):
    return fingerprint(ModelSource("m", folder, adapter), tensors)


def true_hash(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def edit(path, at=50_000):
    """Change one byte in place and restore the mtime, so that only the ctime shows it."""
    before = path.stat()
    latest = max(before.st_ctime_ns, path.lstat().st_ctime_ns)
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))
    while path.stat().st_ctime_ns <= latest or path.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def snapshot(model, repo, commit):
    """The folder as the hub's client lays it out."""
    (folder := repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "blobs").mkdir(exist_ok=True)
    for file in model.iterdir():
        if not (blob := repo / "blobs" / true_hash(file)).exists():
            shutil.copyfile(file, blob)
        (folder / file.name).symlink_to(f"../../blobs/{blob.name}")
    return folder


def test_any_byte_of_the_weights_the_adapter_or_the_config_changes_it(model, tmp_path):
    (model / WEIGHTS).rename(model / "a.safetensors")
    save_file({"v": torch.ones(100_000)}, model / "b.safetensors")
    index = {"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"r": 8}')
    save_file({"a": torch.ones(100_000)}, adapter / "adapter_model.safetensors")
    rng, seen = random.Random(0), [of(model), of(model, adapter)]
    for path in [model / "config.json", *sorted(model.glob("*.safetensors")), *sorted(adapter.iterdir())]:
        for at in rng.sample(range(path.stat().st_size), 5):
            edit(path, at)
            seen.append(of(model, adapter))
    assert len(set(seen)) == len(seen) == 27


def test_a_state_dict_is_hashed_whole(model):
    weight = torch.arange(4096.0).view(64, 64).bfloat16()
    zeroed = weight.clone()
    zeroed[5, 7] = 0
    variants = weight, zeroed, weight.T, weight.view(32, 128), weight.view(torch.float16), torch.tensor(1.0)
    assert len({of(model, tensors={"w": x}) for x in variants}) == len(variants)
    assert of(model, tensors={"w": weight.T}) == of(model, tensors={"w": weight.T.contiguous()})


def test_both_forms_stay_as_calibrations_name_them(model):
    (model / WEIGHTS).write_bytes(b"weights")
    assert of(model) == "d2803d45fb619314"
    assert sampled_fingerprint(ModelSource("m", model), {"w": torch.arange(100.0)}) == "1a3ebeba15135dc4"


def test_a_folder_is_read_once_until_it_is_edited(model, reads):
    first = of(model)
    assert (of(model), reads) == (first, [WEIGHTS])
    edit(model / WEIGHTS)
    assert of(model) == of(model) != first
    assert reads == [WEIGHTS] * 2


def test_a_file_written_just_now_is_not_remembered(model, reads, monkeypatch):
    monkeypatch.setattr(hashing, "_CLOCK_STEP_NS", 3600 * 10**9)
    assert (of(model), reads) == (of(model), [WEIGHTS] * 2)


def test_the_hubs_files_are_not_read_and_match_a_copy(model, tmp_path, reads):
    from_hub = of(snapshot(model, tmp_path / "repo", "c0ffee"))
    assert not reads
    assert from_hub == of(model)


@pytest.mark.hub
def test_a_real_download_is_named_by_its_hash():
    path = ModelFiles.find(SMOL).source.folder / WEIGHTS
    assert file_hash(path) == hashing._read_hash(path)


def test_an_edited_blob_is_read_even_through_a_later_snapshot(model, tmp_path):
    first = snapshot(model, tmp_path / "repo", "c0ffee")
    edit(first / WEIGHTS)
    for folder in first, snapshot(model, tmp_path / "repo", "decade"):
        assert file_hash(folder / WEIGHTS) == true_hash(first / WEIGHTS) != true_hash(model / WEIGHTS)


def test_a_link_of_the_users_own_is_read(model, tmp_path):
    (tmp_path / "blobs").mkdir()
    (model / WEIGHTS).symlink_to((model / WEIGHTS).rename(tmp_path / "blobs" / ("0" * 64)))
    assert file_hash(model / WEIGHTS) == true_hash(model / WEIGHTS)


def test_a_cache_that_cannot_be_written_only_costs_time(model, cache, reads):
    cache.write_text("")  # not a folder, which stops root as well
    assert [file_hash(model / WEIGHTS) for _ in range(2)] == [true_hash(model / WEIGHTS)] * 2
    assert len(reads) == 2


@pytest.mark.parametrize("left", [b"", b"5af571", b"\xff" * 64])
def test_a_torn_entry_is_written_again_by_whoever_meets_it(model, cache, left):
    file_hash(model / WEIGHTS)
    (entry,) = (cache / "forkscore" / "sha256").iterdir()
    entry.write_bytes(left)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(file_hash, [model / WEIGHTS] * 32)) == {true_hash(model / WEIGHTS)}
    assert entry.read_text() == true_hash(model / WEIGHTS)


def test_a_missing_file_is_named(model):
    (model / WEIGHTS).unlink()
    with pytest.raises(ModelError, match=WEIGHTS):
        of(model)
