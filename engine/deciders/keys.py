"""Which API key, if any, a URL may be sent. Quick to import."""

import os
import re
from contextlib import suppress

from engine.errors import SettingError

KEY_VARIABLE = "FORKSCORE_API_KEY"
ORIGIN_VARIABLE = "FORKSCORE_API_ORIGIN"
LOCAL_SERVER = "http://127.0.0.1:8090"

# A key's variable, the variable that says where it goes, and where it goes if that is unset.
_BINDINGS = (
    (KEY_VARIABLE, ORIGIN_VARIABLE, LOCAL_SERVER),
    ("TYPESAFE_API_KEY", "TYPESAFE_BASE_URL", "https://api.typesafe.ai"),
    ("OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com"),
)
# Narrower than the standard, so that no HTTP client can read another host out of the same text.
_URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>[\w.-]+|\[[\da-f:.]+\])(?::(?P<port>\d{1,5}))?(?:/[\w.~%:@+=,/-]*)?",
    re.ASCII | re.IGNORECASE,
)


def origin_of(url: str, what: str = "a server's URL") -> str:
    """Normalised scheme, host and port. The error does not quote the URL, which may hold a secret."""
    parts = _URL.fullmatch(url)
    if parts is None or int(parts["port"] or 0) > 65535:
        raise SettingError(
            f"{what} should be http[s]://HOST[:PORT][/PATH], with no user, password or query; "
            f"a key belongs in {KEY_VARIABLE}"
        )
    scheme = parts["scheme"].lower()
    port = int(parts["port"] or (443 if scheme == "https" else 80))
    return f"{scheme}://{parts['host'].lower()}:{port}"


def key_for(url: str) -> str | None:
    """The key that the environment binds to this URL's origin. Whoever sends it must follow no redirect."""
    if (variable := _variable_for(url)) is None:
        return None
    if not re.fullmatch(r"[!-~]+", key := _read(variable)):
        raise SettingError(f"{variable}: an API key must be printable ASCII with no spaces")
    return key


def refuses_key(status: int, body: str) -> bool:
    """Whether a reply may be about the key. A 403 that says permission_error is about the host or origin."""
    return status == 401 or (status == 403 and "permission_error" not in body)


def key_sent_to(url: str) -> str:
    """A sentence for a refusal: which key went to this URL, or why none did. The server cannot know that."""
    if variable := _variable_for(url):
        return f"The key that was sent is the one in {variable}"
    setting = f"{ORIGIN_VARIABLE}={origin_of(url)}"
    if not _read(KEY_VARIABLE):
        return f"No key was sent; set {KEY_VARIABLE} and {setting}"
    if home := _read(ORIGIN_VARIABLE):
        cause = f"{ORIGIN_VARIABLE} keeps it for {origin_of(home)}"
    else:
        cause = f"{ORIGIN_VARIABLE} is unset, which keeps it for {LOCAL_SERVER}"
    return f"No key was sent, because {cause}; set {setting}"


def _variable_for(url: str) -> str | None:
    origin = origin_of(url)
    if _read(ORIGIN_VARIABLE):
        origin_of(_read(ORIGIN_VARIABLE), ORIGIN_VARIABLE)
    for variable, home_variable, home in _BINDINGS:
        with suppress(SettingError):  # another program's setting, which need not suit this one
            if _read(variable) and origin_of(_read(home_variable) or home) == origin:
                return variable
    return None


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()
