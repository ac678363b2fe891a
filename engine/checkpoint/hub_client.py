"""Calls to the Hugging Face hub and its cache, with deadlines, and with each failure's cause in words."""

import logging
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import TensorInfo, tqdm

from engine.errors import EngineError, SettingError
from engine.usercache import user_cache

DEADLINE_S = 15.0  # for a reply that a load cannot do without
BRIEF_DEADLINE_S = 3.0  # for the listing of a commit whose files are cached
_BAR_BYTES = 1 << 20  # a smaller file has arrived before its bar could be read
_REVISION = re.compile(r"(?!.*\.\.)[^\s/\\:\x00][^\s\\:\x00]*")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_T = TypeVar("_T")


@dataclass(frozen=True)
class CachedCommit:
    """A commit's folder in the cache."""

    folder: Path
    listed: frozenset[str] | None  # every file that the commit has on the hub; None if that is not known

    @property
    def commit(self) -> str:
        return self.folder.name


def resolve(name: str, revision: str | None) -> CachedCommit:
    """The commit that a load on this machine takes: the cached one, however partial, or else the hub's."""
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise SettingError(f"the revision should be a commit, a tag or a branch; got {revision!r}")
    with suppress(errors.LocalEntryNotFoundError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        return CachedCommit(folder, _cached_listing(name, folder.name))
    return look_up(name, revision)


def look_up(name: str, revision: str | None) -> CachedCommit:
    """Ask the hub for a revision's commit and listing, which the cache then keeps. No file is downloaded."""
    return _within(DEADLINE_S, lambda: _ask_for_listing(name, revision))


def list_cached(name: str, snapshot: CachedCommit) -> CachedCommit:
    """`look_up` for a commit whose weights are cached, which can load without its listing.

    If the hub is silent, only the first load waits. Later ones ask in the background and go on at once.
    """

    def ask() -> CachedCommit:
        found = _ask_for_listing(name, snapshot.commit)
        note_silence(snapshot.folder, silent=False)
        return found

    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home
        if _silence_note(snapshot.folder).exists():
            _in_background(ask)
            raise EngineError("the hub was silent at an earlier load, so this one did not wait for it")
    try:
        return _within(BRIEF_DEADLINE_S, ask)
    except TimeoutError:
        note_silence(snapshot.folder, silent=True)
        raise


def note_silence(folder: Path, *, silent: bool) -> None:
    """Record whether the hub was silent about this commit's folder. If so, `list_cached` does not wait."""
    with suppress(OSError, RuntimeError):  # with nowhere to write, each load waits
        note = _silence_note(folder)
        if silent:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
        else:
            note.unlink()


def _silence_note(folder: Path) -> Path:
    return user_cache() / "unlisted" / sha256(bytes(folder)).hexdigest()


def _ask_for_listing(name: str, revision: str | None) -> CachedCommit:
    def keep(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    # `model_info` raises the cause of a failure, where `snapshot_download` would fall back on the cache.
    info = HfApi().model_info(name, revision=revision, timeout=DEADLINE_S)
    hub_log = logging.getLogger(snapshot_download.__module__)
    hub_log.addFilter(keep)
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], tqdm_class=_DownloadBar))
    finally:
        hub_log.removeFilter(keep)
    listed = _cached_listing(name, folder.name)
    if listed is None and info.siblings and info.sha == folder.name:  # the cache is read-only
        listed = frozenset(file.rfilename for file in info.siblings)
    if listed is None:
        raise OSError("the hub did not list its files")
    return CachedCommit(folder, listed)


def recorded_absent(name: str, commit: str, path: str) -> bool:
    """Whether some client asked the hub for this file, and noted that there is none."""
    return not isinstance(try_to_load_from_cache(name, path, revision=commit), str | None)


def _require_access(name: str, commit: str) -> None:
    """Raises if files cannot be had now. A download would retry for minutes before it said so."""
    url = hf_hub_url(name, "config.json", revision=commit)
    with suppress(errors.EntryNotFoundError):
        _within(DEADLINE_S, lambda: get_hf_file_metadata(url, timeout=DEADLINE_S))


def tensor_headers(name: str, commit: str) -> dict[str, TensorInfo]:
    """Read the safetensors' headers by range requests. Empty if a mirror serves only whole files."""
    _require_access(name, commit)
    try:
        found = _within(4 * DEADLINE_S, lambda: HfApi().get_safetensors_metadata(name, revision=commit))
    except Exception:  # the download that follows reports what is wrong, if anything is
        return {}
    return {key: tensor for file in found.files_metadata.values() for key, tensor in file.tensors.items()}


def download(name: str, commit: str, paths: Sequence[str]) -> None:
    """Download these files of a commit into the cache."""
    _require_access(name, commit)
    for path in paths:
        hf_hub_download(name, path, revision=commit, tqdm_class=_DownloadBar)


def _within(seconds: float, call: Callable[[], _T]) -> _T:
    """Call with a deadline. Some of the hub client's requests have no timeout, and none covers DNS."""
    return _in_background(call).result(seconds)


def _in_background(call: Callable[[], _T]) -> Future[_T]:
    outcome = Future[_T]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, name="hub", daemon=True).start()
    return outcome


def reason(error: BaseException) -> str:
    """Why a call failed, and what to do about it."""
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    host = urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]
    said = " ".join(str(error).split())[:300]
    response = getattr(error, "response", None)
    status, kinds = getattr(response, "status_code", 0), {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, errors.HFValidationError):
        return "there is no such folder, and that is not the form of a hub id"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) is set. Unset it for one run"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms on its page at {host}, then {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such commit, tag or branch of it. Name another with --revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such folder, and no such repository at {host}. If it is private, {_LOG_IN}"
    if status == 429:
        wait = getattr(response, "headers", {}).get("retry-after", "")
        when = f"in {wait} s" if wait.isdigit() else "in a few minutes"
        return f"{host} has rate-limited this machine. Try again {when}; for a higher limit, {_LOG_IN}"
    if status in (401, 403):
        return f"{host} refused access (status {status}). With a token that may read it, {_LOG_IN}"
    if status >= 500:
        return f"{host} is failing (status {status}). Try again later"
    if isinstance(error, ImportError) and "socks" in said.lower():
        return "a SOCKS proxy is set, which needs a package: pip install socksio. Or unset ALL_PROXY"
    # By name, since the hub client's HTTP library differs between its versions.
    route = "the network and the proxy that is set" if getproxies().keys() - {"no"} else "the network"
    if kinds & {"TimeoutError", "TimeoutException"}:
        return f"{host} did not reply in time. Check {route}"
    if "TransportError" in kinds:
        return f"{host} cannot be reached ({said}). Check {route}"
    return said.rstrip(".") or type(error).__name__


def _cached_listing(name: str, commit: str) -> frozenset[str] | None:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return frozenset(file.path for file in get_cached_repo_tree(name, revision=commit))
    return None


class _DownloadBar(tqdm):
    """A progress bar for large files. Unlike the hub client's, it also shows when stderr is a log."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        named["disable"] = (named.get("total") or 0) < _BAR_BYTES
        named["desc"] = (named.get("desc") or "").rpartition("/")[2]  # in place of the end of its URL
        if not (sys.stderr and sys.stderr.isatty()):
            named["mininterval"] = 10
        super().__init__(*positional, **named)
