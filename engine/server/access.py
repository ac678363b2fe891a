"""Who may call the server: API keys, and no web page of another origin."""

import hashlib
import ipaddress
import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from threading import Lock

from starlette.datastructures import Headers

from engine.errors import SettingError
from engine.schema.errors import Refusal

KEYS_VARIABLE = "FORKSCORE_API_KEYS"

_KEY = re.compile(r"[!-~]+")
# A key holds no space, so `NAME: KEY` is never a bare key.
_NAMED = re.compile(r"(?P<name>[\w.@-]{1,64}):(?:[ \t]+(?P<key>.*))?", re.ASCII)
_HASHING = Lock()  # each hash takes 32 MiB
_HOST_NAME = re.compile(r"[\w.-]+", re.ASCII)
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


@dataclass(frozen=True)
class Key:
    """An API key, and its name if it has one."""

    secret: str = field(repr=False)
    name: str | None = None

    @classmethod
    def parse(cls, entry: str) -> "Key":
        """From `KEY` or `NAME: KEY`."""
        named = _NAMED.fullmatch(entry)
        return cls(named["key"] or "", named["name"]) if named else cls(entry)

    @property
    def label(self) -> str:
        """The name that receipts give this key. Hashing an unnamed key is slow the first time."""
        if self.name:
            return self.name
        with _HASHING:
            return key_hash(self.secret)


@cache
def key_hash(key: str) -> str:
    """A hash that is the same on every server. It is slow, so that guesses at a key are costly to test."""
    hashed = hashlib.scrypt(key.encode(), salt=b"forkscore key", n=2**15, r=8, p=1, maxmem=2**26, dklen=6)
    return f"scrypt:{hashed.hex()}"


@dataclass
class Access:
    """Who may call the server. Each of `keys` is `KEY` or `NAME: KEY`.

    With no keys, anyone who can reach the socket may call, under an IP address or one of `hosts`.
    """

    keys: tuple[str, ...] = field(default=(), repr=False)
    hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._by_digest = _index(self.keys)
        for host in self.hosts:
            if not _HOST_NAME.fullmatch(host):
                raise SettingError(f"--allow-host takes a bare host name, with no scheme or port: {host!r}")

    def replace_keys(self, keys: tuple[str, ...]) -> None:
        """Takes effect from the next request. Raises SettingError, and changes nothing, if there are none."""
        if not keys:
            raise SettingError("a server that has API keys cannot be left with none")
        self._by_digest, self.keys = _index(keys), keys

    def check_site(self, headers: Headers) -> None:
        """Refuse a request that a web page of another site made, directly or by DNS rebinding."""
        host = headers.get("host", "").lower()
        # A page that points its own domain at this machine passes the Origin check, but it has to
        # name that domain in Host. Where keys are needed it gains nothing, so any name will do.
        if not self.keys and not self._knows(host):
            message = f"this server does not answer to {host!r}; start it with --allow-host or API keys"
            raise Refusal(403, message, "permission_error")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Refusal(403, "web pages of another origin may not call this server", "permission_error")

    def check_key(self, headers: Headers) -> Key | None:
        """The key that was sent, or None on a server with no keys."""
        if not self.keys:
            return None
        if not (offered := _offered_key(headers)):
            raise Refusal(403, "send an API key as 'Authorization: Bearer KEY'", "authentication_error")
        # By digest, so that the time taken says nothing about how much of a key was right.
        if (key := self._by_digest.get(hashlib.sha256(offered).digest())) is None:
            raise Refusal(401, "the API key is wrong", "authentication_error", {"www-authenticate": "Bearer"})
        return key

    def _knows(self, host: str) -> bool:
        parts = _HOST_HEADER.fullmatch(host)
        if parts is None:
            return False
        name = parts["ipv6"] or parts["name"]
        return name in ("localhost", *map(str.lower, self.hosts)) or _is_address(name)


def cache_scope(headers: Headers) -> str:
    """Callers share cached prefixes only with those who send the same key, checked or not."""
    return hashlib.sha256(_offered_key(headers)).hexdigest()


class KeySources:
    """Reads API keys from the environment and a file. Each source that is given must hold a key."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._text = ""

    def read(self, access: Access | None = None) -> tuple[str, ...]:
        """Read the keys, and install them in `access`. A reload refuses a file that looks cut short."""
        keys: list[str] = []
        text = ""
        if KEYS_VARIABLE in os.environ:
            keys += _valid_keys(os.environ[KEYS_VARIABLE].split(","), KEYS_VARIABLE)
        if self._file is not None:
            text = self._file.read_text(encoding="utf-8-sig", errors="replace")
            lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
            keys += _valid_keys(lines, str(self._file))
            if self._is_cut_short(text):
                raise SettingError(f"{self._file} looks half-written; if it is whole, end it with a newline")
        if access:
            access.replace_keys(tuple(keys))
        self._text = text
        return tuple(keys)

    def _is_cut_short(self, text: str) -> bool:
        """Whether a half-written file ends in part of a key, which would be accepted as a weak key.

        Some tools never write a last newline, so the file is compared with its previous text.
        """
        before = [line.strip() for line in self._text.splitlines()]
        last = text.rpartition("\n")[2].strip()
        if not last or last.startswith("#") or last in before:  # as when the last key has been revoked
            return False
        return self._text.endswith("\n") or any(line.startswith(last) for line in before)


def _index(entries: tuple[str, ...]) -> dict[bytes, Key]:
    keys = sorted(map(Key.parse, entries), key=lambda key: key.name is None)  # named entries first
    if {key.name for key in keys} & {key.secret for key in keys}:
        raise SettingError("a key's name is itself an API key, and receipts would store it")
    index: dict[bytes, Key] = {}
    for key in keys:
        first = index.setdefault(hashlib.sha256(key.secret.encode()).digest(), key)
        if key.name not in (None, first.name):
            raise SettingError(f"{first.name} and {key.name} have the same API key")
    return index


def _offered_key(headers: Headers) -> bytes:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip().encode() if scheme.lower() == "bearer" else b""


def _valid_keys(entries: list[str], source: str) -> list[str]:
    keys = [key for entry in entries if (key := entry.strip())]
    if not keys:
        raise SettingError(f"{source} holds no API key")
    if not all(_KEY.fullmatch(Key.parse(key).secret) for key in keys):
        raise SettingError(
            f"{source}: each entry must be KEY or NAME: KEY, saved as UTF-8. A key is printable ASCII "
            "with no spaces, and a name is up to 64 letters, digits and ._@-"
        )
    return keys


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
