"""Short hashes of JSON values, which stored files use in place of the values. Quick to import."""

import json
from hashlib import sha256


def digest(value: object) -> str:
    """Key order counts, because it changes the prompt. Stored files depend on this exact form."""
    return sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]


def wording_digest(kind: str, instructions: object, criteria: object) -> str:
    """Identifies a question by what the model reads of it: not its id, or the way it was written down."""
    if kind == "noul":
        sides = criteria if isinstance(criteria, dict) else {}
        criteria = [sides.get("true"), sides.get("false")]
    return digest([kind, instructions, criteria])
