"""From JSON bytes to a checked request. The command line reads its files through this too."""

import json
from typing import Any

from engine.schema import MAX_DEPTH, MAX_QUOTED_CHARS, InvalidRequest, Request, parse_request, too_deep


def decode_request(data: bytes) -> Request:
    """Parse and check a request. Raises InvalidRequest."""
    return parse_request(decode_json(data))


def decode_json(data: bytes, depth: int = MAX_DEPTH, encoding: str | None = None) -> Any:
    """Parse JSON, or raise InvalidRequest. With no `encoding`, it detects UTF-8, UTF-16 and UTF-32."""
    if not data or data.isspace():
        raise _invalid("json_invalid", "Input is empty; it should be a JSON object")
    try:
        return json.loads(data.decode(encoding) if encoding else data, object_pairs_hook=unique_keys)
    except InvalidRequest:
        raise
    except RecursionError:
        raise _invalid("too_deep", too_deep(depth).message()) from None
    except UnicodeDecodeError as error:
        raise _invalid("json_invalid", f"Not UTF-8 at byte {error.start}; save it as UTF-8") from None
    except ValueError as error:
        raise _invalid("json_invalid", f"Invalid JSON: {error}") from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict that refuses a repeated key, which would silently drop a question, an option or a field."""
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            message = f"{key[:MAX_QUOTED_CHARS]!r} appears twice; ids and keys should be distinct"
            raise _invalid("duplicate_key", message)
        unique[key] = value
    return unique


def _invalid(kind: str, message: str) -> InvalidRequest:
    return InvalidRequest([{"loc": [], "msg": message, "type": kind}])
