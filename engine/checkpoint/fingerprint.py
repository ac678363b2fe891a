"""Fingerprints of a model, which are the same wherever its files lie."""

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from engine.checkpoint.filehash import file_hash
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

_READERS = 8  # files or tensors hashed at once
_SAMPLE = 64  # bytes from the start, the middle and the end of each tensor
_INCIDENTAL = ("_name_or_path", "transformers_version")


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
