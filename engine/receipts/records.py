"""Writing and reading receipts. They are plain dicts in the wire's form, so the hook needs no pydantic."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from engine.datafiles import log
from engine.datafiles.levels import own_numbers
from engine.datafiles.log import File
from engine.digest import digest, wording_digest
from engine.errors import SettingError
from engine.receipts.log import LABEL, OPENING, RECEIPT, append, create, read

GateBranch = Literal["act", "abstain", "error"]
Wire = Mapping[str, Any]

_PROBE_BYTES = 64 * 1024


class Receipts:
    """A log of decisions in `path`. With `keep_state` it also stores states, questions and error messages."""

    def __init__(self, path: File, *, keep_state: bool = False) -> None:
        self.path, self.keep_state = os.path.abspath(os.path.expanduser(path)), keep_state  # noqa: PTH100, PTH111
        create(self.path)

    def write(
        self,
        state: object,
        questions: Mapping[str, Wire],
        reply: Wire | None,
        *,
        decider: str,
        seconds: float,
        error: BaseException | str | None = None,
        context: object = None,
        gate: str | None = None,
        branch: GateBranch | None = None,
        action: str | None = None,
        thresholds: Mapping[str, float | None] | None = None,
        id: str | None = None,
        key: str | None = None,
        limit: int | None = None,
    ) -> str:
        """Store one decision and return its id. Raises OSError if the file cannot take it.

        state, questions: None and {} if the request could not be read.
        reply: the wire response, or None after an error.
        error: a string is stored as it is, so it must not quote the state.
        gate, branch, action, thresholds: who asked, what it did, and what it asked of each question.
        key: the name or hash of the API key that called, and never the key itself.
        limit: in bytes. A larger receipt leaves out the request's text and then, with no reply, its names.
        """
        id, reply = id or os.urandom(16).hex(), reply or {}
        record = {
            "id": id,
            "state_hash": None if state is None else digest(state),
            **source_of(decider, reply, seconds),
            "gate": gate,
            "branch": branch,
            "action": action,
            "error": type(error).__name__ if isinstance(error, BaseException) else error,
            "context": context,
            "key": key,
            "answers": {
                name: _answer(name, question, reply) | {"threshold": (thresholds or {}).get(name)}
                for name, question in questions.items()
            },
        }
        if self.keep_state:
            record |= {"state": state, "questions": questions}
            if isinstance(error, BaseException):
                record["message"] = str(error)
        try:
            append(self.path, RECEIPT, [_trimmed(record, limit, bool(reply)) if limit else record])
        except (TypeError, ValueError):  # the context holds a NaN, or a key that JSON cannot store
            append(self.path, RECEIPT, [record | {"context": str(context)}])
        return id

    def check(self, *, room: bool = False) -> None:
        """Raise OSError if the file cannot be opened to append or, with `room`, cannot grow."""
        append(self.path, RECEIPT, [])
        if room:
            with log.open_private(self.path) as file:
                log.lock(file)
                end = file.seek(0, os.SEEK_END)
                try:
                    log.append(file, b" " * _PROBE_BYTES)  # readers skip blanks, should a kill leave them
                finally:
                    file.truncate(end)


def _trimmed(record: dict[str, Any], limit: int, answered: bool) -> dict[str, Any]:
    """Leave parts out of a record that is over `limit` bytes, and list them in its `omitted`."""
    if "state" in record and len(log.encode(record)) > limit:
        text = [name for name in ("state", "questions", "message") if name in record]
        record = {name: value for name, value in record.items() if name not in text} | {"omitted": text}
    if not answered and len(log.encode(record)) > limit:
        record = record | {"answers": {}, "omitted": [*record.get("omitted", []), "answers"]}
    return record


def source_of(decider: str, reply: Wire, seconds: float) -> dict[str, Any]:
    """The decider and model that gave a reply. A cascade's reply has one per answer, in `x_sources`."""
    return {
        "decider": decider,
        "model": reply.get("model"),
        "setup": reply.get("x_setup"),
        "calibrated": reply.get("x_calibrated", False),
        "calibration": reply.get("x_calibration"),
        "seconds": round(seconds, 6),
    }


def _answer(name: str, question: Wire, reply: Wire) -> dict[str, Any]:
    kind = question["type"]
    criteria: Any = question.get("criteria")
    wording = wording_digest(kind, question.get("instructions"), criteria)
    if kind == "noul":
        options = ["yes", "no"]
    else:
        options = list(criteria if kind == "choice" else map(str, range(len(criteria))))
    # The options are listed apart, because tools that store JSON may reorder an object's keys.
    entry: dict[str, Any] = {"type": kind, "wording": wording, "options": options}
    if kind == "score" and (numbers := own_numbers(criteria)):
        entry["numbers"] = numbers  # so that `label` reads a number alike with and without the wording
    if not reply:
        return entry | {"probabilities": None, "confidence": None, "calibrated": False}
    answer = reply["answers"][name]
    entry["calibrated"] = answer.get("x_calibrated", reply.get("x_calibrated", False))
    if kind == "noul":  # the wire gives it no confidence, so this is a choice's formula for two options
        yes = answer["noul"]
        entry |= {"probabilities": {"yes": yes, "no": 1 - yes}, "confidence": abs(2 * yes - 1)}
    else:
        probabilities = {option: answer["probabilities"][option] for option in options}
        entry |= {"probabilities": probabilities, "confidence": answer["confidence"]}
    return entry | {"source": reply["x_sources"][name]} if "x_sources" in reply else entry


class LoggedAnswer(NamedTuple):
    """One question's answer in a receipt, with its latest label."""

    type: str
    wording: str  # as `schema.wording_hash` gives it
    options: list[str]  # as `schema.option_keys` gives them
    probabilities: dict[str, float] | None  # in the order of `options`; None after an error
    confidence: float | None
    threshold: float | None
    label: str | None  # one of `options`
    calibrated: bool = False
    numbers: list[int | None] | None = None  # a score's levels' own numbers, if they are not the indexes


class Decision(NamedTuple):
    """What one decider answered about one state. `state` and `questions` are None unless they were kept."""

    line: int
    id: str
    time: str
    state_hash: str | None  # None if the request could not be read; `answers` may then be empty
    state: Any
    questions: dict[str, dict[str, Any]] | None
    decider: str
    model: str | None
    setup: dict[str, str] | None
    calibrated: bool  # all of `answers`
    calibration: str | None  # as `Calibration.digest` gives it
    seconds: float
    gate: str | None
    branch: GateBranch | None
    action: str | None
    error: str | None
    context: Any
    answers: dict[str, LoggedAnswer]
    key: str | None = None  # the name or hash of the API key, from a server that has keys


def is_receipts(path: File) -> bool:
    """Whether the file's first whole line is a receipt or a label, of any version."""
    first = next((line.fields for line in log.read_file(path, OPENING)), {})
    return RECEIPT in first or LABEL in first


def read_decisions(path: File) -> Iterator[Decision]:
    """Yield the file's decisions in order, each answer with its latest label.

    A cascade's receipt gives one `Decision` for each decider whose answers it holds, with the same `id`.
    """
    labels: dict[tuple[str, str], str] = {}
    line = 0
    try:
        for line, record in read(path, LABEL):  # noqa: B007
            labels[record["receipt"], record["question"]] = record["label"]
        for line, record in read(path, RECEIPT):
            yield from _decisions(line, record, labels)
    except (KeyError, TypeError, AttributeError) as error:
        raise SettingError(
            f"{path}, line {line}: a field is missing or of the wrong type ({error})"
        ) from None


def _decisions(line: int, record: Wire, labels: Mapping[tuple[str, str], str]) -> Iterator[Decision]:
    groups: dict[str, tuple[Wire, dict[str, LoggedAnswer]]] = {}
    for name, entry in record["answers"].items():
        source = entry.get("source", {})
        _, answers = groups.setdefault(repr(source | {"calibrated": None}), (source, {}))
        answers[name] = LoggedAnswer(
            entry["type"],
            entry["wording"],
            entry["options"],
            entry["probabilities"] and {key: entry["probabilities"][key] for key in entry["options"]},
            entry["confidence"],
            entry["threshold"],
            labels.get((record["id"], name)),
            entry.get("calibrated", _may_be_calibrated(source or record)),
            entry.get("numbers"),
        )
    for source, answers in groups.values() or [({}, {})]:
        questions = {name: record["questions"][name] for name in answers} if "questions" in record else None
        fields = {"state": None, "key": None, **record, **source}
        fields |= {"line": line, "questions": questions, "answers": answers}
        fields["calibrated"] = fields["calibrated"] and all(answer.calibrated for answer in answers.values())
        yield Decision(*(fields[name] for name in Decision._fields))


def _may_be_calibrated(source: Wire) -> bool:
    """Release 0.1.0 logs only the reply's flag, which is false if a calibration left any answer alone."""
    return source["calibrated"] or source["calibration"] is not None
