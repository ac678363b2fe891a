"""Short hashes of JSON values, which stored files use in place of the values. Quick to import."""

import json
from hashlib import sha256


def digest(value: object) -> str:
    """Hash a JSON value. Key order counts, as it does in a prompt. Stored files depend on this exact form."""
    return sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]


def wording_digest(kind: str, instructions: object, criteria: object) -> str:
    """Hash what the model reads of a question, leaving out its id and the form in which it was given."""
    if kind == "noul":
        sides = criteria if isinstance(criteria, dict) else {}
        criteria = [sides.get("true"), sides.get("false")]
    return digest([kind, instructions, criteria])
