"""From JSON bytes to a checked request. The command line reads its files through this too."""

import json
from typing import Any

from engine.schema import MAX_DEPTH, InvalidRequest, Request, parse_request


def decode_request(data: bytes) -> Request:
    if not data or data.isspace():
        raise _invalid("json_invalid", "Input is empty; it should be a JSON object")
    try:
        value = json.loads(data, object_pairs_hook=unique_keys)
    except InvalidRequest:
        raise
    except RecursionError:
        raise _invalid("too_deep", f"JSON should be nested at most {MAX_DEPTH} levels deep") from None
    except UnicodeDecodeError as error:
        raise _invalid("json_invalid", f"Not UTF-8 at byte {error.start}; save it as UTF-8") from None
    except ValueError as error:
        raise _invalid("json_invalid", f"Invalid JSON: {error}") from None
    return parse_request(value)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict that refuses a repeated key, which would silently drop a question, an option or a field."""
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise _invalid("duplicate_key", f"{key!r} appears twice; ids and keys should be distinct")
        unique[key] = value
    return unique


def _invalid(kind: str, message: str) -> InvalidRequest:
    return InvalidRequest([{"loc": [], "msg": message, "type": kind}])
