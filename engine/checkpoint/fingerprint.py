"""Fingerprints of a model, which are the same wherever its files lie."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path

import torch
from torch import Tensor

from engine.checkpoint.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    WEIGHTS,
    ModelSource,
    read_json,
    shard_names,
)
from engine.errors import ModelError
from engine.usercache import user_cache

_READERS = 8  # files or tensors hashed at once
_SAMPLE = 64  # bytes from the start, the middle and the end of each tensor
_INCIDENTAL = ("_name_or_path", "transformers_version")
_SHA256 = re.compile("[0-9a-f]{64}")
_SMALL_BYTES = 1 << 18  # hashing these takes no longer than looking them up
# A file's times can be this coarse, so a second edit that soon after the first could leave them unchanged.
_CLOCK_STEP_NS = 2 * 10**9


def fingerprint(source: ModelSource, tensors: Mapping[str, Tensor] | None = None) -> str:
    """A hash of the config, the weights and the adapter. Stored calibrations depend on its exact form.

    tensors: the weights, if they do not come from the source's files. They are read whole on every call.
    """
    folder = source.folder
    try:
        files = {"config.json": folder / "config.json"}
        if tensors is None:
            # Where a folder has both, the tree pass reads the index and transformers the single file.
            paths = (folder / name for name in shard_names(folder))
            entries = filter(Path.exists, (folder / WEIGHTS, folder / INDEX))
            files |= {os.path.relpath(path, folder): path for path in (*entries, *paths)}
        if source.adapter:
            files |= {f"adapter {name}": source.adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        with ThreadPoolExecutor(_READERS) as pool:
            hashes = dict(zip(files, pool.map(file_hash, files.values()), strict=True))
            if tensors is not None:
                names = (f"tensor {name} {x.dtype} {list(x.shape)}" for name, x in tensors.items())
                hashes |= zip(names, pool.map(_tensor_hash, tensors.values()), strict=True)
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read the files of {source.name}: {error}") from error
    return sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:16]


def file_hash(path: Path) -> str:
    """The SHA-256 in hex. For a large file it may come from its name in the hub's cache, or be remembered."""
    status = path.stat()
    if status.st_size <= _SMALL_BYTES:
        return _read_hash(path)
    if known := _hub_hash(path, status):
        return known
    # Entries need no lock: writers agree, and a half-written one is only a miss.
    with suppress(OSError, RuntimeError, ValueError):  # RuntimeError: the user has no home
        if _SHA256.fullmatch(digest := _entry(path, status).read_text()):
            return digest
    settled = all(
        abs(time.time_ns() - at) > _CLOCK_STEP_NS for at in (status.st_mtime_ns, status.st_ctime_ns)
    )
    digest = _read_hash(path)
    if settled:
        with suppress(OSError, RuntimeError):  # with nowhere to write, the next load reads the file again
            entry = _entry(path, status)
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(digest)
    return digest


def _read_hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _hub_hash(path: Path, status: os.stat_result) -> str | None:
    """The hash in the name of a blob in the hub's cache, which `snapshots/COMMIT/NAME` links to.

    A link is made once its blob is complete, so a blob that is newer than any of its links has been edited.
    """
    if not path.is_symlink():
        return None
    target = path.readlink()  # one step only: the blob may itself link to a store with other names
    blob = Path(os.path.normpath(path.absolute().parent / target))
    snapshots = blob.parent.with_name("snapshots") if blob.parent.name == "blobs" else None
    if not (snapshots and _SHA256.fullmatch(blob.name) and path.absolute().is_relative_to(snapshots)):
        return None
    name = Path(*path.absolute().relative_to(snapshots).parts[1:])
    links = (commit / name for commit in snapshots.iterdir())
    made = [link.lstat() for link in links if link.is_symlink() and link.readlink() == target]
    intact = all(status.st_mtime_ns <= x.st_mtime_ns and status.st_ctime_ns <= x.st_ctime_ns for x in made)
    return blob.name if intact else None


def _entry(path: Path, status: os.stat_result) -> Path:
    """Where the hash is remembered. The key includes the ctime, which a program cannot set back."""
    key = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return user_cache() / "sha256" / sha256(ascii(key).encode()).hexdigest()


def _tensor_hash(tensor: Tensor) -> str:
    return sha256(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()


def sampled_fingerprint(source: ModelSource, tensors: Mapping[str, Tensor] | None = None) -> str:
    """The fingerprint that files from release 0.1.0 hold, which hashes only a sample of each tensor."""
    config = read_json(source.folder / "config.json")
    kept = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    hashed = sha256(json.dumps(kept, sort_keys=True).encode())
    if tensors is None:
        paths = (source.folder / name for name in shard_names(source.folder))
        samples = [sample for path in paths for sample in _file_samples(path)]
    else:
        samples = [(name, _tensor_sample(tensor)) for name, tensor in tensors.items()]
    for name, sample in sorted(samples):
        hashed.update(name.encode() + sample)
    if source.adapter:
        hashed.update((source.adapter / ADAPTER_CONFIG).read_bytes())
        for name, sample in sorted(_file_samples(source.adapter / ADAPTER_WEIGHTS)):
            hashed.update(name.encode() + sample)
    return hashed.hexdigest()[:16]


def _spans(size: int) -> list[tuple[int, int]]:
    length = min(size, _SAMPLE)
    return [(start, length) for start in (0, (size - length) // 2, size - length)]


def _file_samples(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each tensor's sample. The file is parsed here, because safetensors cannot read less than a row."""
    with path.open("rb", buffering=0) as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data = file.tell()
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            sample = b""
            for start, length in _spans(end - begin):
                file.seek(data + begin + start)
                sample += file.read(length)
            yield name, sample


def _tensor_sample(tensor: Tensor) -> bytes:
    data = tensor.detach().flatten().view(torch.uint8)
    return b"".join(bytes(data[start : start + length].tolist()) for start, length in _spans(len(data)))
