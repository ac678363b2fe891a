"""A prompt's label logits as the wire response."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from engine.readout.answers import Correction, read_answers
from engine.readout.calibration import Calibration
from engine.schema import Question, Response, Setup, Usage


def read_reply(
    questions: Mapping[str, Question],
    rows: Iterable[np.ndarray],
    suffix_counts: Sequence[int],
    *,
    corrections: Sequence[Correction] | None,
    calibration: Calibration | None,
    model: str,
    setup: Setup,
    usage: Usage,
) -> Response:
    """Build the response from each suffix's label logits. Question `i` has `suffix_counts[i]` of the rows."""
    rest = iter(rows)
    logits = [list(islice(rest, count)) for count in suffix_counts]
    answers = read_answers(questions, logits, corrections, calibration)
    return Response(
        model=model,
        usage=usage,
        answers=answers,
        x_calibrated=all(answer.x_calibrated for answer in answers.values()),
        x_calibration=calibration.digest if calibration else None,
        x_setup=setup,
    )
