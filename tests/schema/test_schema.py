import json
import pickle
import random
import subprocess
import sys
from types import MappingProxyType

import pytest
import typesafe_sdk as sdk

from engine.errors import RequestError
from engine.schema import (
    MAX_REPORTED_ERRORS,
    Choice,
    ChoiceAnswer,
    InvalidRequest,
    Noul,
    NoulAnswer,
    Response,
    Score,
    ScoreAnswer,
    Usage,
    parse_request,
)

NOUL = {"type": "noul", "instructions": "Is it wet?"}


def asking(question, state="rain"):
    return {"state": state, "questions": {"q": question}}


def choice(criteria):
    return asking({"type": "choice", "criteria": criteria})


def score(criteria):
    return asking({"type": "score", "criteria": criteria})


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def refusal(value):
    with pytest.raises(InvalidRequest) as caught:
        parse_request(value)
    json.dumps(caught.value.details, ensure_ascii=False, allow_nan=False).encode()
    return caught.value


def test_our_classes_the_sdks_and_wire_dicts_are_one_request():
    fields = {
        "Noul": {"instructions": {"ask": "wet?"}, "criteria": {"true": "water", "false": None}},
        "Choice": {"instructions": "Who?", "criteria": {"pipes": ["taps"], "roof": None}},
        "Score": {"criteria": ["dry", {"level": "damp"}]},
    }
    ours = {kind.__name__: kind(**fields[kind.__name__]) for kind in (Noul, Choice, Score)}
    theirs = {name: getattr(sdk, name)(**given) for name, given in fields.items()}
    wire = {name: {"type": name.lower(), **given} for name, given in fields.items()}
    for questions in (ours, theirs, wire):
        request = parse_request({"state": "x", "questions": questions})
        assert request.questions == ours
        assert request.model is None
        assert parse_request(request) is request
        assert parse_request(json.loads(request.model_dump_json())) == request


@pytest.mark.parametrize(
    "value",
    [
        asking(NOUL, ""),
        asking(NOUL, {}),
        asking(NOUL, []),
        asking(NOUL, nested(64)),
        asking({**NOUL, "criteria": None}),
        asking({"type": "noul", "instructions": None, "criteria": {"false": "dry"}}),
        choice({"only": None}),
        choice(dict.fromkeys(map(str, range(255)))),
        score(["only"]),
        score(list("0123456789")),
        {"state": "", "questions": dict.fromkeys(map(str, range(1024)), NOUL)},
        {**asking(NOUL), "model": "jev-latest", "seed": float("nan"), "assets": {}},
    ],
)
def test_edges_that_are_valid(value):
    request = parse_request(value)
    assert request.state == value["state"]
    assert list(request.questions) == list(value["questions"])


@pytest.mark.parametrize(
    ("value", "loc", "words"),
    [
        ([], "", "dictionary"),
        ({"questions": {"q": NOUL}}, "state", "required"),
        ({"state": ""}, "questions", "required"),
        ({"state": "", "questions": {}}, "questions", "at least 1"),
        ({"state": "", "questions": {"": NOUL}}, "questions..[key]", "at least 1"),
        ({"state": "", "questions": dict.fromkeys(map(str, range(1025)), NOUL)}, "questions", "1024"),
        ({**asking(NOUL), "assets": {"<a>": {"type": "image"}}}, "", "images"),
        ({**asking(NOUL), "model": 4}, "model", "string"),
        (asking(NOUL, None), "state", "a string, an object or an array"),
        (asking(NOUL, 4), "state", "a string, an object or an array"),
        (asking(NOUL, nested(65)), "state", "64"),
        (asking(NOUL, nested(5000)), "state", "64"),
        (asking(NOUL, [float("nan")]), "state", "finite"),
        (asking(NOUL, [float("-inf")]), "state", "finite"),
        (asking(NOUL, [10**5000]), "state", "finite"),
        (asking(NOUL, "\ud800"), "state", "surrogate"),
        (asking(NOUL, {"\ud800": 1}), "state", "surrogate"),
        (asking(NOUL, {1: "one"}), "state", "keys"),
        (asking(NOUL, b"bytes"), "state", "bytes is not JSON"),
        (asking(NOUL, {"photo": sdk.Image(b"png")}), "state", "Image is not JSON"),
        (asking("Is it wet?"), "questions.q", "object"),
        (asking({"instructions": "x"}), "questions.q", "'noul', 'choice' or 'score'"),
        (asking({"type": ["noul"]}), "questions.q", "'noul', 'choice' or 'score'"),
        (asking({"type": "box"}), "questions.q", "image"),
        (asking(sdk.Box(instructions="The dog")), "questions.q", "image"),
        (asking({"type": "noul", "criteria": {"true": None}}), "questions.q", "instructions"),
        (asking({**NOUL, "criterion": "x"}), "questions.q.criterion", "not permitted"),
        (asking({**NOUL, "criteria": {"yes": "x"}}), "questions.q.criteria.yes.[key]", "'true'"),
        (asking({**NOUL, "instructions": nested(65)}), "questions.q.instructions", "64"),
        (choice({}), "questions.q.criteria", "at least 1"),
        (choice(dict.fromkeys(map(str, range(256)))), "questions.q.criteria", "255"),
        (choice(["a", "b"]), "questions.q.criteria", "dictionary"),
        (score([]), "questions.q.criteria", "at least 1"),
        (score(["x"] * 11), "questions.q.criteria", "10"),
        (score(["x", None]), "questions.q.criteria.1", "a string"),
        (score({"0": "low", "1": "high"}), "questions.q.criteria", "Sequence"),
        (score({"low", "high"}), "questions.q.criteria", "Sequence"),
        (score("low"), "questions.q.criteria", "Sequence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_where_and_why(value, loc, words):
    error = refusal(value)
    (detail,) = error.details
    assert set(detail) == {"loc", "msg", "type"}
    assert ".".join(map(str, detail["loc"])) == loc
    assert words in detail["msg"]
    assert str(error) == f"{loc or 'request'}: {detail['msg']}"


def test_a_refusal_is_a_short_request_error_that_crosses_processes():
    error = refusal({"state": "", "questions": dict.fromkeys(map(str, range(500)))})
    assert isinstance(error, RequestError)
    assert len(error.details) == MAX_REPORTED_ERRORS
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_state_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    assert refusal(asking(NOUL, loop)).details[0]["type"] == "too_deep"


def test_option_keys_are_exact():
    keys = ["A", "a", " A", "A ", "", "\u00e9", "e\u0301"]
    assert list(parse_request(choice(dict.fromkeys(keys))).questions["q"].criteria) == keys


def test_numeric_levels_become_text_because_the_sdk_refuses_them_in_a_legend():
    assert parse_request(score([1, 2.5, True])).questions["q"].criteria == ["1", "2.5", "true"]


def test_the_state_is_a_plain_copy_in_the_callers_order():
    turns = [("hi",)]
    request = parse_request(asking(NOUL, MappingProxyType({"z": turns, "a": None})))
    turns.append("later")
    assert json.dumps(request.state) == '{"z": [["hi"]], "a": null}'


def test_any_damage_is_accepted_or_refused_cleanly():
    rng = random.Random(0)
    junk = [None, 0, True, float("nan"), "", "\udc00", b"x", [], {}, [None], {"\ud800": 1}, {0: 0}, object()]

    def damaged(value):
        if rng.random() < 0.06:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {rng.choice([key] * 30 + ["\ud800", 7]): damaged(item) for key, item in value.items()}
        return [damaged(item) for item in value] if isinstance(value, list) else value

    valid = [asking({**NOUL, "criteria": {"true": "x"}}), choice({"a": "x", "b": None}), score(["a", ["b"]])]
    accepted = 0
    for _ in range(3000):
        try:
            request = parse_request(damaged({**rng.choice(valid), "model": "m"}))
        except InvalidRequest as error:
            json.dumps(error.details, ensure_ascii=False).encode()
        else:
            json.dumps(request.model_dump(), ensure_ascii=False, allow_nan=False).encode()
            accepted += 1
    assert 500 < accepted < 2500


def test_the_official_sdk_reads_a_response_as_we_do():
    answers = {
        "n": NoulAnswer(noul=0.9),
        "c": ChoiceAnswer(choice="a", confidence=0.5, probabilities={"a": 0.75, "b": 0.25}),
        "s": ScoreAnswer(score=0.5, confidence=0, legend={0: "x", 1: ["y"]}, probabilities={0: 0.5, 1: 0.5}),
    }
    ours = Response(model="local", usage=Usage(input_tokens=7), answers=answers)
    wire = ours.model_dump(mode="json")
    assert {key for key in wire if not key.startswith("x_")} == {"model", "usage", "answers"}
    assert wire["usage"] == {"input_tokens": 7, "output_tokens": 0, "x_cached_tokens": 0}
    assert wire["answers"]["s"]["legend"] == {"0": "x", "1": ["y"]}
    assert Response.model_validate(wire) == ours

    theirs = sdk.SystemOneResponse.model_validate_json(json.dumps(wire))
    for group, name in [("nouls", "n"), ("choices", "c"), ("scores", "s")]:
        assert list(getattr(ours, group)) == [name]
        assert wire["answers"][name]["x_calibrated"] is False
        standard = getattr(ours, group)[name].model_dump(exclude={"x_calibrated"})
        assert standard == getattr(theirs, group)[name].model_dump()


@pytest.mark.parametrize("flag", [False, True])
def test_an_answer_with_no_flag_of_its_own_takes_the_replys(flag):
    answers = {"a": {"type": "noul", "noul": 0.5}, "b": {"type": "noul", "noul": 0.5, "x_calibrated": True}}
    wire = {"model": "m", "usage": {"input_tokens": 1}, "answers": answers, "x_calibrated": flag}
    reply = Response.model_validate_json(json.dumps(wire))
    assert [answer.x_calibrated for answer in reply.answers.values()] == [flag, True]


def test_the_schema_imports_no_model_library():
    code = "import sys, engine.schema; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
