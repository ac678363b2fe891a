"""Short hashes of JSON values, which stored files use in place of the values. Quick to import."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any


def digest(value: object) -> str:
    """Key order counts, because it changes the prompt. Stored files depend on this exact form."""
    return sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]


def wording_digest(kind: str, instructions: object, criteria: object) -> str:
    """Identifies a question by what the model reads of it: not its id, or the way it was written down."""
    if kind == "noul":
        sides = criteria if isinstance(criteria, dict) else {}
        criteria = [sides.get("true"), sides.get("false")]
    return digest([kind, instructions, criteria])


def calibration_digest(stored: Mapping[str, Any]) -> str:
    """Identifies a calibration file's JSON by what changes the probabilities."""
    applied = stored.get("temperatures", {}) if stored["version"] > 1 else {}
    temperatures = [(kind, float(temperature)) for kind, temperature in applied.items()]
    entries = [
        (wording, [float(entry["temperature"]), entry.get("bias") and list(map(float, entry["bias"]))])
        for wording, entry in stored.get("questions", {}).items()
    ]
    return digest([sorted(temperatures), sorted(entries)])
