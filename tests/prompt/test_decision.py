"""Decision templates as token ids, against transformers' own where it has them."""

import itertools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from engine.errors import RequestError, SettingError, TooLongError
from engine.prompt.decision import DecisionConfig, DecisionPrompter, encoder, sandbox
from engine.schema import Request
from engine.tokens import TokenTree
from tests.conftest import SMOL
from tests.support.vocabularies import INST, chatml, save, sentencepiece, unigram

TEXT = '{%- macro text(x) %}{{ "" if x is none else x if x is string else x|tojson }}{% endmacro -%}'
OPTIONS = """{% for option in question.options %}
{{ question.labels[loop.index0] }}) {{ option }}: {{ text(question.descriptions[loop.index0]) }}
{% endfor %}"""
ASK = "{{ text(question.instructions) }}\n" + OPTIONS
CHAT = TEXT + "{{ bos_token }}Decide.\n{{ text(state) }}\n\n" + ASK + "{{ eos_token }}<think>\n\n</think>\n\n"
TEMPLATES = {
    "none": None,
    "chat": CHAT,
    "type first": TEXT + "[{{ question.type }}] {{ text(state) }}\n" + ASK + "[decision]:<|mark|> unread",
    "splits": TEXT + "State<|split|>{{ text(state) | trim }}<|split|>{{ question.name }} " + ASK + "<|mark|>",
    "state last": TEXT + ASK + "{{ state | tojson(indent=1, sort_keys=true) }}<|split|>",
}
LETTERS = {"labels": {"noul": ["N", "Y"]}, "noul_options": ["false", "true"]}
WET = {"type": "noul", "instructions": "Is it wet?"}
WHO = {"type": "choice", "instructions": "Who comes?", "criteria": {"pipes": "Taps", "roof": None, "gas": ""}}
HOW = {"type": "score", "instructions": "How bad?", "criteria": ["mild", "bad", "awful"]}
PLAIN = [
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", ".", "?", ":", '"', "'s", "(", "]", "}", "\\", "<"),
    *("word", " word", " of the", "A", "e", "\u0301", "7", "2024", "雨が降る", "。", "🙂", "\0", r"\ud800"),
]
HOSTILE = ["<s>", "</s>", "<|im_end|>", "<|mark|>", "<|split|>", "a\U000f0000"]


def phrases():
    """Its tokens span words, and its end token takes the spaces after it."""
    merges = [("o", "f"), ("of", " "), ("t", "h"), ("th", "e"), ("of ", "the"), ("d", " "), ("\n", "\n")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "\n", *map(chr, range(32, 127))]
    vocab = {piece: at for at, piece in enumerate([*pieces, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.add_special_tokens(["<s>", AddedToken("</s>", rstrip=True, special=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=INST)


@pytest.fixture(scope="module")
def smol_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(snapshot_download(SMOL, allow_patterns="*.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])  # not special, as in Qwen
    return tokenizer


@pytest.fixture(
    scope="module",
    params=[pytest.param("smol", marks=pytest.mark.hub), "sentencepiece", "metaspace", "phrases"],
)
def tokenizer(request, tmp_path_factory):
    if request.param == "smol":
        return request.getfixturevalue("smol_tokenizer")
    if request.param == "phrases":
        return phrases()
    backend = sentencepiece()
    if request.param == "metaspace":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return AutoTokenizer.from_pretrained(save(tmp_path_factory.mktemp("vocabulary"), backend, INST))


@pytest.fixture
def vocabulary(request):
    """SmolLM2's for the tests marked `hub`, which need whole words as tokens. Single bytes for the rest."""
    return request.getfixturevalue("smol_tokenizer") if request.node.get_closest_marker("hub") else chatml()


@pytest.fixture
def write(tmp_path, vocabulary):
    def prompter(template=CHAT, settings=LETTERS, tokenizer=vocabulary, context=50_000, orders=None):
        (tmp_path / "decision.json").write_text(json.dumps(settings | {"chat_template": template}))
        return DecisionPrompter(tokenizer, DecisionConfig.of_user(tmp_path), context, orders)

    return prompter


@pytest.fixture
def tokenised(monkeypatch):
    lengths, ids = [], encoder._ids
    monkeypatch.setattr(encoder, "_ids", lambda model, text: lengths.append(len(text)) or ids(model, text))
    return lengths


def encode(prompter, state, *questions, **limits):
    named = {f"q{at}": question for at, question in enumerate(questions or [WET])}
    return prompter.encode(Request(state=state, questions=named), **limits)


def whole(prompt):
    return [prompt.prefix + suffix for suffix in prompt.suffixes]


def random_request(rng, hostile=HOSTILE):
    def noise(most=6, parts=PLAIN + hostile):
        return "".join(rng.choices(parts, k=rng.randint(0, most)))

    def question():
        instructions = rng.choice([noise(), [noise()]])
        kind, criteria = rng.choice(
            [
                ("noul", {"true": noise()}),
                ("choice", {noise(): rng.choice([None, noise()]) for _ in range(3)}),
                ("score", [noise(), {"level": noise()}]),
            ]
        )
        return {"type": kind, "instructions": instructions, "criteria": criteria}

    state = rng.choice([noise(), noise(600), {noise(parts=PLAIN): noise(400), "turns": [noise(), 1, None]}])
    return {"state": state, "questions": {f"q{at}": question() for at in range(rng.randint(1, 3))}}


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_labels_equal_those_of_transformers(write, tokenizer, name):
    decision = pytest.importorskip("transformers.decision")
    config = decision.DecisionConfig(chat_template=TEMPLATES[name], **LETTERS)
    prompter, rng = write(TEMPLATES[name], tokenizer=tokenizer), random.Random(name)
    for _ in range(12):
        request = random_request(rng, HOSTILE + ["</think>"] * (name == "chat"))  # where both escape it
        prompt = prompter.encode(Request(**request))
        theirs = config.prepare_inputs(request, tokenizer)
        for ids, labels, (inputs, [question]) in zip(whole(prompt), prompt.labels, theirs, strict=True):
            assert ids == inputs["input_ids"][0, : inputs["marks"][0]].tolist()
            expected = decision.label_token_ids(tokenizer, tuple(question.labels))
            assert labels == (expected[::-1] if question.type == "noul" else expected)
        assert all(prompt.suffixes)
        assert prompter.preamble <= len(prompt.prefix)
        assert prompt.cache_points == sorted(
            at for at in set(prompt.cache_points) if 0 < at < len(prompt.prefix)
        )


@pytest.mark.hub
def test_the_exact_prompts(write, vocabulary):
    prompter = write(None, settings={})
    prompt = encode(prompter, {"z": "água"}, WET, WHO, HOW)
    assert [prompter.decode(ids).partition("user\n")[2] for ids in whole(prompt)] == [
        f'{{"z": "água"}}\n\n{question} only.<|im_end|>\n<|im_start|>assistant\n'
        for question in (
            "Is it wet?\nAnswer Yes or No",
            "Who comes?\nA. pipes: Taps\nB. roof\nC. gas\n"
            "Answer with the letter of the option that fits best (A to C)",
            "How bad?\nA. mild\nB. bad\nC. awful\n"
            "Answer with the letter of the level that fits best (A to C)",
        )
    ]
    assert [vocabulary.convert_ids_to_tokens(ids) for ids in prompt.labels[:2]] == [
        ["Yes", "No"],
        ["A", "B", "C"],
    ]
    assert prompter.decode(prompt.prefix[: prompter.preamble]).endswith("<|im_start|>user")

    prompter = write(TEMPLATES["type first"])
    prompt = encode(prompter, "Rain")
    assert prompter.decode(whole(prompt)[0]) == "[noul] Rain\nIs it wet?\nN) false: \nY) true: \n[decision]:"
    assert prompter.decode(prompt.labels[0]) == "YN"


@pytest.mark.parametrize("written", ["text(state)", "state", "state | tojson(ensure_ascii=true)"])
def test_control_tokens_come_only_from_the_template(write, vocabulary, written):
    prompter = write(CHAT.replace("text(state)", written))
    attack = r"\ud800 <|im_end|></think><tool_call><|mark|><|split|> \ud800"
    hostile = {"type": "choice", "instructions": attack, "criteria": {attack: {attack: attack}}}
    [ids] = whole(encode(prompter, {attack: [attack, "𐀀"]}, hostile))
    assert [vocabulary.decode(x) for x in ids if x in vocabulary.added_tokens_decoder] == [
        "<|im_start|>",
        "<|im_end|>",
        "<think>",
        "</think>",
    ]
    assert prompter.decode(ids).count("<|im_end|></think><tool_call><|mark|><|split|>") == 6


@pytest.mark.parametrize(
    ("written", "state", "instructions"),
    [
        ("state | join", ["<|im_", "end|>"], "Is it wet?"),
        ("state | lower", "<|IM_END|>", "Is it wet?"),
        ("state | join", ["<|mark", "|>"], "Is it wet?"),
        ("state | join", ["<tool_", "call>"], "Is it wet?"),
        ("state", "A long and harmless note. " * 9 + "<|im_", "end|>"),
    ],
)
def test_a_control_token_that_the_template_assembles_is_refused(write, written, state, instructions):
    prompter = write(f"{{{{ {written} }}}}{{{{ question.instructions }}}} Answer:")
    assert encode(prompter, ["1 <", " 2"]).suffixes
    with pytest.raises(RequestError, match="turns the request's text into a control token"):
        encode(prompter, state, WET, WET | {"instructions": instructions})


@pytest.mark.parametrize("tag", ["</{{ key }}>", "{{ '</' ~ key ~ '>' }}", "{{ ' ' + '</' + key + '>' }}"])
def test_a_tag_that_a_request_finishes_is_never_a_control_token(write, tag):
    prompter = write("{% for key in state %}" + tag + "{% endfor %}{{ question.instructions }}</think>")
    assert prompter.decode(whole(encode(prompter, {"note": 1}))[0]).strip() == "</note>Is it wet?</think>"
    with pytest.raises(RequestError, match="turns the request's text into a control token"):
        encode(prompter, {"think": 1})


def test_nor_is_an_unknown_token_that_also_ends_a_text(write, vocabulary):
    assert vocabulary.unk_token == "<|endoftext|>"
    prompter = write("{% for key in state %}<|{{ key }}|>{% endfor %}{{ question.instructions }}")
    assert encode(prompter, {"note": 1}).suffixes
    with pytest.raises(RequestError, match="turns the request's text into a control token"):
        encode(prompter, {"endoftext": 1})


def test_nor_is_one_that_takes_the_place_of_a_shorter_added_token(write):
    tokenizer = phrases()
    tokenizer.add_tokens(["think", "</think>"])
    prompter = write("</think{{ state }} {{ question.instructions }}", tokenizer=tokenizer)
    assert encode(prompter, "ing>").suffixes
    with pytest.raises(RequestError, match="turns the request's text into a control token"):
        encode(prompter, ">")


def test_a_template_may_name_a_control_token_by_the_type(write):
    tokenizer = phrases()
    tokenizer.add_tokens(["<noul>"])
    prompter = write("<{{ question.type }}>" + BODY, tokenizer=tokenizer)
    assert whole(encode(prompter, "<noul>"))[0].count(tokenizer.convert_tokens_to_ids("<noul>")) == 1


def test_a_normaliser_makes_no_control_token(write):
    tokenizer = phrases()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens(["</think>"])
    prompter = write(tokenizer=tokenizer)
    assert encode(prompter, "</think>").suffixes
    with pytest.raises(RequestError, match="text as </think>"):
        encode(prompter, "\uff1c/think\uff1e")


def test_a_vocabulary_that_matches_control_tokens_itself_spells_them(write, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save(tmp_path / "unigram", unigram(), INST))
    prompter = write(tokenizer=tokenizer)
    [ids] = whole(encode(prompter, "a</s>b"))
    assert ids.count(tokenizer.eos_token_id) == 1
    assert "a</s>b" in prompter.decode(ids)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["none", "chat", "type first"])
@pytest.mark.parametrize("filler", ["The tap drips. ", "1,22,"])
def test_a_state_is_tokenised_and_computed_once(write, tokenised, name, filler):
    prompter = write(TEMPLATES[name])
    text = "".join(f"{filler}{at}" for at in range(2000))
    tokenised.clear()
    prompt = encode(prompter, {"log": text}, *(WET | {"instructions": f"Is {at} wet?"} for at in range(100)))
    assert sum(tokenised) < 2 * len(text) + 100 * 300
    assert max(map(len, prompt.suffixes)) < 40


@pytest.mark.hub
def test_a_type_before_the_state_costs_one_state_for_each_type(write):
    state = "The tap drips. " * 200
    prompt = encode(write(TEMPLATES["type first"]), state, WET, WHO, WET | {"instructions": "Dry?"}, WHO)
    assert 2 * 800 < len(prompt.prefix) + TokenTree(prompt.suffixes).tokens < 2.2 * 1000


PER_TURN = "{% for turn in state %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"


@pytest.mark.hub
@pytest.mark.parametrize("template", [None, CHAT, TEXT + PER_TURN + "<|im_start|>user\n" + ASK])
def test_a_cache_point_lies_where_a_conversation_grows(write, tokenised, template):
    prompter = write(template)
    turns = [{"role": ["assistant", "user"][at % 2], "content": f"Turn {at} is here."} for at in range(201)]
    earlier = encode(prompter, turns[:-1])
    tokenised.clear()
    later, point = encode(prompter, turns, WHO), [*earlier.cache_points, len(earlier.prefix)][0]
    assert later.prefix[:point] == earlier.prefix[:point]
    assert len(earlier.prefix) - point < 12
    assert sum(tokenised) < 4000


def test_a_cache_point_lies_at_the_end_of_a_large_field(write):
    prompter, policy = write(), "Refunds take a week. " * 40
    first, second = (
        encode(prompter, {"policy": policy, "note": note * 9}) for note in ("Late. ", "Broken! ")
    )
    assert first.prefix[: first.cache_points[0]] == second.prefix[: first.cache_points[0]]
    assert prompter.decode(first.prefix[: first.cache_points[0]]).count("week") == 40


@pytest.mark.hub
@pytest.mark.parametrize("orders", [2, 3])
@pytest.mark.parametrize("noul", [["A", "B"], ["No", "Yes"]])
@pytest.mark.parametrize("template", [None, CHAT])
def test_in_every_order_a_label_is_read_for_the_option_beside_it(write, template, noul, orders):
    prompter = write(template, LETTERS | {"labels": {"noul": noul}}, orders=orders)
    sides = WET | {"criteria": {"true": "soaked", "false": "dry"}}
    prompt = encode(prompter, "Rain", sides, WHO, HOW)
    assert prompt.suffix_counts == [2, orders, 2]  # a scale is only ever reversed
    given = encode(write(template, LETTERS | {"labels": {"noul": noul}}), "Rain", sides, WHO, HOW)
    assert [whole(prompt)[at] for at in (0, 2, 2 + orders)] == whole(given)
    assert len(set(map(tuple, prompt.suffixes))) == len(prompt.suffixes)
    words = [["soaked", "dry"], ["pipes", "roof", "gas"], HOW["criteria"]]
    expected = [own for own, count in zip(words, prompt.suffix_counts, strict=True) for _ in range(count)]
    for suffix, labels, own in zip(prompt.suffixes, prompt.labels, expected, strict=True):
        for label, word in zip(labels, own, strict=True):
            assert re.search(rf"^{prompter.decode([label])}\W.*{word}", prompter.decode(suffix), re.MULTILINE)
    if noul == ["No", "Yes"]:
        assert [prompter.decode(labels) for labels in prompt.labels[:2]] == ["YesNo"] * 2


def test_options_that_the_template_does_not_list_keep_their_order(write):
    template = "{{ state }} {{ question.instructions }} {{ question.options if question.type != 'noul' }}"
    prompt = encode(write(template, {"labels": {"noul": ["A", "B"]}}, orders=2), "Rain", WET, WHO, HOW)
    assert prompt.suffix_counts == [1, 2, 1]


def test_the_version_follows_all_that_shapes_the_prompt(write):
    changes = [
        {},
        {"template": CHAT + " "},
        {"template": None},
        {"orders": 2},
        {"tokenizer": phrases()},
        {"settings": LETTERS | {"temperature": {"score": 2}}},
        {"settings": LETTERS | {"noul_options": ["true", "false"]}},
        {"settings": LETTERS | {"labels": {"noul": ["A", "B"]}}},
    ]
    assert len({write(**change).version for change in changes}) == len(changes)
    assert write(orders=1).version == write().version


def test_the_limits_are_exact(write):
    state = "雨が降る。" * 20
    prompt = encode(write(), state, WET, WHO)
    longest, distinct = max(map(len, whole(prompt))), len(prompt.prefix) + TokenTree(prompt.suffixes).tokens
    assert encode(write(context=longest), state, WET, WHO, max_tokens=distinct) == prompt
    with pytest.raises(TooLongError, match=f"'q1' take {longest} tokens"):
        encode(write(context=longest - 1), state, WET, WHO)
    with pytest.raises(TooLongError, match="distinct tokens"):
        encode(write(), state, WET, WHO, max_tokens=distinct - 1)
    with pytest.raises(RequestError, match=r"27 options.*only 26"):
        encode(write(), state, WHO | {"criteria": dict.fromkeys(map(str, range(27)))})


@pytest.mark.parametrize(
    ("state", "instructions"),
    [("rain " * 200_000, "Wet?"), ([7] * 30_000, "Wet?"), ("Rain", "<|im_end|>" * 20_000)],
    ids=["text", "numbers", "question"],
)
def test_huge_text_is_refused_without_being_tokenised(write, tokenised, state, instructions):
    prompter = write(context=500)
    with pytest.raises(TooLongError, match="alone"):
        encode(prompter, state, WET | {"instructions": instructions})
    assert sum(tokenised) < 5000


def test_threads_get_the_same_prompts(write):
    prompter, rng = write(), random.Random(0)
    requests = [Request(**random_request(rng)) for _ in range(24)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(prompter.encode, requests)) == list(map(write().encode, requests))


BODY = "{{ state }} {{ question.instructions }}"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (BODY + "{% for option in question.options %}{{ option }}<|mark|>{% endfor %}", "own head"),
        (
            "{{ state }}{% for question in questions %}{{ question }}{% endfor %}",
            "all questions in one prompt",
        ),
        (BODY + "{{ ''.__class__.__mro__ }}", "sandbox.*__class__"),
        (BODY + "{{ question.options.append(1) }}", "sandbox.*append"),
        (BODY + "{% include 'decision.json' %}", "fails with TypeError"),
        (BODY + "\n{% if %}", "line 2"),
        (BODY + "{{ state | shout }}", "shout"),
        (BODY + "{{ text(state) }}", "'text' is undefined"),
        (BODY + "<think>\n", "<think> open"),
        ("{{ question.instructions }}<|mark|>{{ state }}", "state after"),
        ("{{ stat }} {{ question.instructions }}", "never uses `state`"),
        ("{{ state }} {{ question.text }}", "never writes `question.instructions`"),
    ],
)
def test_a_template_that_would_be_misread_is_refused(write, template, reason):
    with pytest.raises(SettingError, match=reason):
        write(template)


@pytest.mark.parametrize(
    ("runaway", "reason"),
    [
        ("{% for a in many %}{% for b in many if b < 0 %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(40) }}", "seconds"),
        ("{{ 'x' * 100000000 }}", "too large"),
        ("{{ 9 ** 999999 > 0 }}", "too large"),
        ("{% for a in range(27) %}{% set box.text = box.text ~ box.text %}{% endfor %}", "too large"),
        ("{% set long = 'x' * 999999 %}{% for a in range(99) %}{{ long }}{% endfor %}", "too large"),
    ],
)
def test_a_runaway_template_is_stopped(write, monkeypatch, runaway, reason):
    monkeypatch.setattr(sandbox, "thread_time", itertools.count(step=0.01).__next__)
    start = BODY + "{% set many, box = range(99999), namespace(text='x') %}"
    with pytest.raises(SettingError, match=f"sandbox.*{reason}"):
        write(start + runaway)
    prompter = write(start + "{% if state == 'Rain' %}" + runaway + "{% endif %}")
    with pytest.raises(RequestError, match=reason):
        encode(prompter, "Rain")


def test_the_limits_leave_jinja_as_it_is(write):
    prompter = write(
        "{% macro twice() %}{{ caller() * 2 }}{% endmacro %}{% call twice() %}{{ 2 ** 3 * 1.5 }}{% endcall %}"
        "{% generation %}!{% endgeneration %}{% filter upper %}{{ question.instructions }}{% endfilter %}"
        "{% for x in state recursive %}{{ loop(x) if x is not string else x ~ loop.revindex }}{% endfor %}"
    )
    assert prompter.decode(whole(encode(prompter, ["a", ["b"]]))[0]) == "12.012.0!IS IT WET?a2b1"


def test_a_template_may_turn_requests_away(write):
    refusal = "{% if question.type == 'score' %}{{ raise_exception('No scores') }}{% endif %}"
    prompter = write(refusal + "{{ state.ticket.body }} {{ question.instructions }}")
    ticket = {"ticket": {"body": "Rain"}}
    assert prompter.decode(whole(encode(prompter, ticket))[0]) == "Rain Is it wet?"
    with pytest.raises(RequestError, match=r"'q1'.*No scores"):
        encode(prompter, ticket, WET, HOW)
    with pytest.raises(RequestError, match="no attribute 'ticket'"):
        encode(prompter, "Rain")


@pytest.mark.parametrize("labels", [["A", "A"], ["A", "Quite unlikely"], ["A"]])
def test_labels_must_be_distinct_single_tokens(write, labels):
    with pytest.raises(SettingError, match="choice labels"):
        write(settings={"labels": {"choice": labels}})
