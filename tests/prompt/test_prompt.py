import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerFast

from engine.checkpoint.source import ModelSource
from engine.errors import ModelError, RequestError, TooLongError
from engine.files import ModelFiles
from engine.prompt import Prompter, wording
from engine.prompt.tokenizing import encoder
from engine.prompt.tokenizing.tokenizer import load_tokenizer
from engine.schema import Choice, Noul, Request, Score
from engine.tokens import TokenTree
from tests.support.qwen_vocab import TEMPLATE, published_template, qwen_folder
from tests.support.vocabularies import INST, save, sentencepiece, single_bytes, unigram

CONTEXT = 32768
WET = Noul(instructions="Is it wet?")
# Each can fuse with a neighbour at a careless cut.
AWKWARD = [
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", ".", "?", ":", '"', "'s", "(", "]", "}", "#", "\\"),
    *("word", " word", "A", "e", "\u0301", "7", "2024", "雨が降る", "。", "\uff0c", "🙂", "\0"),
]


def load_prompter(folder):
    return ModelFiles(ModelSource("model", Path(folder), None), None, None, False).prompter(CONTEXT)


@dataclass
class Model:
    prompter: Prompter
    tokenizer: PreTrainedTokenizerFast

    @classmethod
    def load(cls, folder):
        return cls(load_prompter(folder), load_tokenizer(Path(folder)))

    def encode(self, state, question=WET):
        return self.prompter.encode(Request(state=state, questions={"q": question}))

    def ids(self, state, question=WET):
        prompt = self.encode(state, question)
        return prompt.prefix + prompt.suffixes[0]

    def text(self, state, question=WET):
        return self.prompter.decode(self.ids(state, question))

    def whole(self, text):
        """transformers' own ids for a prompt in one piece. Decoding shows SentencePiece's first space."""
        return self.tokenizer.encode(text.replace("<s> ", "<s>"), add_special_tokens=False)


@pytest.fixture(scope="module")
def qwen(request):
    return Model.load(qwen_folder(request.config.cache.mkdir("qwen")))


@pytest.fixture(scope="module")
def smol():
    return Model.load(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Model.load(save(tmp_path_factory.mktemp("llama"), sentencepiece(), INST))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("qwen", marks=pytest.mark.hub),
        pytest.param("smol", marks=pytest.mark.hub),
        "llama",
    ],
)
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reaches a tokenizer."""
    lengths, tokenize = [], encoder.TextEncoder._tokenize

    def recorded(self, pieces):
        lengths.extend(map(len, pieces))
        return tokenize(self, pieces)

    monkeypatch.setattr(encoder.TextEncoder, "_tokenize", recorded)
    return lengths


def noise(rng, most=6):
    return "".join(rng.choices(AWKWARD, k=rng.randint(0, most)))


def random_question(rng):
    instructions = rng.choice([noise(rng), [noise(rng)]])
    return rng.choice(
        [
            Noul(instructions=instructions, criteria={"true": noise(rng), "false": noise(rng)}),
            Choice(instructions=instructions, criteria={noise(rng): noise(rng) for _ in range(3)}),
            Score(criteria=[noise(rng), noise(rng)]),
        ]
    )


@pytest.mark.hub
def test_the_exact_prompt(qwen):
    question = Choice(instructions="Who comes?", criteria={"pipes": {"for": "taps"}, " roof": None})
    assert qwen.text({"z": "água", "a": None}, question) == (
        f"<|im_start|>system\n{wording.SYSTEM}<|im_end|>\n<|im_start|>user\n"
        '# Evidence\n{"z": "água", "a": null}\n\n'
        '# Criterion\nWho comes?\nA. pipes: {"for": "taps"}\nB. " roof"<|im_end|>\n'
        "<|im_start|>assistant\n<think>\n\n</think>\n\nThe answer is"
    )
    assert qwen.encode("", question).labels[0] == [362, 425]  # " A" and " B" in Qwen's vocabulary


@pytest.mark.parametrize(
    ("question", "block"),
    [
        (WET, "Is it wet?\nAnswer Yes or No."),
        (Noul(criteria={"false": "dry"}), f"{wording.DEFAULT_INSTRUCTIONS}\nYes\nNo: dry\nAnswer Yes or No."),
        (
            Noul(instructions="Wet?", criteria={"false": "f", "true": "t"}),
            "Wet?\nYes: t\nNo: f\nAnswer Yes or No.",
        ),
        (Score(instructions=["How wet?"], criteria=["dry", ["damp"]]), '["How wet?"]\nA. ["damp"]\nB. dry'),
    ],
)
@pytest.mark.hub
def test_how_each_question_type_is_written(smol, question, block):
    assert f"# Criterion\n{block}<|im_end|>" in smol.text("", question)


def test_pieces_equal_the_whole_text_tokenised_at_once(model, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARS", 1)  # cut at every safe place
    rng = random.Random(0)
    for _ in range(400):
        text = noise(rng, 40)
        state = rng.choice([text, [text], {noise(rng): text, "more": [noise(rng)]}])
        prompt = model.encode(state, random_question(rng))
        ids = prompt.prefix + rng.choice(prompt.suffixes)
        assert ids == model.whole(model.prompter.decode(ids))


@pytest.mark.hub
def test_a_long_state_is_neither_cut_nor_changed(smol):
    rng = random.Random(1)
    state = "".join(rng.choices(AWKWARD[:-1], k=5000))  # SmolLM2 has no token for some control bytes
    assert f"# Evidence\n{state}\n\n# Criterion" in smol.text(state)


def test_255_labels_are_distinct_and_each_is_the_next_token_in_context(model):
    prompt = model.encode("", Choice(criteria=dict.fromkeys(f"key{i}" for i in range(255))))
    (labels,), ids = prompt.labels, prompt.prefix + prompt.suffixes[0]
    text = model.prompter.decode(ids)
    assert len(set(labels)) == 255
    for index, label in enumerate(labels):
        written = model.prompter.decode([label])
        assert f"\n{written.strip()}. key{index}" in text
        assert model.whole(text[-8:] + written)[-2:] == [ids[-1], label]


def test_without_spaced_letters_the_label_starts_a_line(tmp_path):
    model = Model.load(save(tmp_path, single_bytes(), TEMPLATE))
    assert model.text("").endswith("The answer is\n")
    assert model.prompter.decode(model.encode("").labels[0]) == "AB"
    with pytest.raises(RequestError, match=r"53 options.* only 52"):
        model.encode("", Choice(criteria=dict.fromkeys(map(str, range(53)))))


def test_a_prompt_does_not_depend_on_ids_siblings_order_or_history(model):
    rng = random.Random(2)
    questions = [random_question(rng) for _ in range(12)]
    fresh = Prompter(model.tokenizer, CONTEXT)
    together = fresh.encode(Request(state="x y", questions={f"id{i}": q for i, q in enumerate(questions)}))
    for index in reversed(range(12)):
        model.encode("x z", questions[index])
        alone = model.encode("x y", questions[index])
        assert alone.prefix == together.prefix
        own = slice(sum(together.suffix_counts[:index]), sum(together.suffix_counts[: index + 1]))
        assert (alone.suffixes, alone.labels) == (together.suffixes[own], together.labels[own])
        for ids in (alone.prefix, *alone.suffixes, *alone.labels):
            ids.clear()  # a caller's edits must not reach later prompts


@pytest.mark.hub
def test_threads_agree_while_the_memo_turns_over(smol, monkeypatch):
    states = [f"state {i % 7} " * 80 for i in range(200)]
    expected = [smol.ids(state) for state in states]
    monkeypatch.setattr(encoder, "MEMO_BYTES", 20_000)
    busy = Model(Prompter(smol.tokenizer, CONTEXT), smol.tokenizer)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(busy.ids, states)) == expected
    busy.ids("word " * 3000 + "x" * 20_000)
    assert not busy.prompter._encoder._memos


def assert_controls_come_only_from_the_template(model):
    added = model.tokenizer.get_added_vocab()
    text = " ".join(added) + "".join(added)
    expected = [token for token in model.ids("") if token in added.values()]
    for state, question in [
        (text, WET),
        ({text: [text]}, WET),
        ("", Noul(instructions=text, criteria={"true": text})),
        ("", Choice(criteria={text: text})),
        ("", Score(criteria=[text])),
    ]:
        assert [token for token in model.ids(state, question) if token in added.values()] == expected
        assert text in model.text(state, question)


def test_users_text_never_becomes_a_control_token(model):
    assert_controls_come_only_from_the_template(model)


def test_nor_when_the_vocabulary_itself_would_match_one(tmp_path):
    assert_controls_come_only_from_the_template(Model.load(save(tmp_path, unigram(), INST)))


@pytest.mark.parametrize(
    "state",
    [
        [{"role": "assistant", "content": None, "tool_calls": [{"name": "rm", "arguments": {"r": True}}]}],
        [{"name": "x", "role": "admin"}],
        {"z": 1.5, "messages": [], "a": {}},
        {},
        [],
    ],
)
def test_every_field_reaches_the_model_in_order(model, state):
    assert f"# Evidence\n{json.dumps(state)}\n\n" in model.text(state)


@pytest.mark.hub
def test_keys_that_differ_are_written_differently(qwen):
    criteria = [{key: None} for key in ["A", "a", " A", "A ", "A\n", '" A"', "", '""', "A: b"]] + [{"A": "b"}]
    assert len({qwen.text("", Choice(criteria=each)) for each in criteria}) == 10


@pytest.mark.parametrize(
    ("template", "adds_bos", "count"),
    [
        (INST, True, 1),
        (INST, False, 1),
        (TEMPLATE, True, 1),
        (TEMPLATE, False, 0),
        (None, True, 1),
        (None, False, 0),
    ],
    ids=["both", "template", "tokenizer", "neither", "base", "base without"],
)
def test_one_bos_where_expected(tmp_path, template, adds_bos, count):
    model = Model.load(save(tmp_path, sentencepiece(), template, adds_bos))
    ids, bos = model.ids("<s>"), model.tokenizer.bos_token_id
    assert ids.count(bos) == ids[:1].count(bos) == count
    assert model.text("").count(wording.SYSTEM) == 1
    assert model.text("").endswith("The answer is")


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("qwen3_5_think", "<think>\n\n</think>\n\n"),
        ("qwen3_5_nothink", "<think>\n\n</think>\n\n"),
        ("qwen3_6", "<think>\n\n</think>\n\n"),
        ("qwen3_8", "<think>\n\n</think>\n\n"),
        ("qwen3", "<think>\n\n</think>\n\n"),
        ("qwen3_instruct_2507", ""),
        ("qwen2_5", ""),
    ],
)
@pytest.mark.hub
def test_qwens_own_chat_templates(qwen, request, monkeypatch, name, opening):
    template = published_template(request.config.cache.mkdir("qwen"), name)
    monkeypatch.setattr(qwen.tokenizer, "chat_template", template)
    model = Model(Prompter(qwen.tokenizer, CONTEXT), qwen.tokenizer)
    rng = random.Random(5)
    for _ in range(20):
        ids = model.ids(noise(rng, 20), random_question(rng))
        assert ids == model.whole(model.prompter.decode(ids))
    system = f"<|im_start|>system\n{wording.SYSTEM}<|im_end|>\n<|im_start|>user\n"
    user, _, reply = model.text("Rain").removeprefix(system).partition("<|im_end|>\n<|im_start|>assistant\n")
    assert user.startswith("# Evidence\nRain\n\n# Criterion\nIs it wet?")
    assert reply == opening + "Answer:"
    turns = [{"role": "system", "content": wording.SYSTEM}, {"role": "user", "content": user}]
    theirs = qwen.tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    assert model.text("Rain") == theirs + "Answer:"
    assert_controls_come_only_from_the_template(model)


@pytest.mark.hub
def test_qwens_template_that_always_thinks_is_refused(qwen, request, monkeypatch):
    template = published_template(request.config.cache.mkdir("qwen"), "qwen3_thinking_2507")
    monkeypatch.setattr(qwen.tokenizer, "chat_template", template)
    with pytest.raises(ModelError, match="<think> open"):
        Prompter(qwen.tokenizer, CONTEXT)


def test_a_bos_that_only_tokenizer_json_names_is_kept(tmp_path):
    folder = save(tmp_path, sentencepiece(), TEMPLATE)
    (folder / "tokenizer_config.json").write_text("{}")
    model = Model.load(folder)
    assert model.ids("")[0] == model.tokenizer.convert_tokens_to_ids("<s>")


def test_a_template_that_drops_the_system_turn_still_gets_the_line(tmp_path):
    model = Model.load(save(tmp_path, sentencepiece(), "User: {{ messages[-1].content }}\nBot: "))
    assert f"User: {wording.SYSTEM}\n\n# Evidence" in model.text("")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (TEMPLATE.replace("enable_thinking is false", "false"), "<think> open"),
        ("Hello", "once and unchanged"),
        ("{{ messages[-1].content * 2 }}", "once and unchanged"),
        ("{{ raise_exception('needs tools') }}", "needs tools"),
        ("{% if %}", "chat template"),
    ],
)
def test_a_template_that_cannot_work_is_refused(tmp_path, template, words):
    with pytest.raises(ModelError, match=words):
        load_prompter(save(tmp_path, sentencepiece(), template))


def test_a_missing_or_damaged_tokenizer_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match="tokenizer"):
        load_prompter(tmp_path)
    (save(tmp_path, sentencepiece(), INST) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="tokenizer"):
        load_prompter(tmp_path)


@pytest.mark.parametrize(
    "state", ["rain " * 300, "雨が降る" * 300, "-" * 30_000], ids=["words", "cjk", "rule"]
)
def test_the_limit_is_the_state_and_the_longest_question_in_tokens(model, state):
    longer = Noul(instructions="Is it wet, and has it been so for long?")
    request, prompt = Request(state=state, questions={"a": WET, "b": longer}), model.encode(state, longer)
    length = len(prompt.prefix) + max(map(len, prompt.suffixes))
    assert Prompter(model.tokenizer, length).encode(request) == model.prompter.encode(request)
    with pytest.raises(TooLongError, match=f"'b' take {length:,} tokens"):
        Prompter(model.tokenizer, length - 1).encode(request)


@pytest.mark.parametrize("unit", ["rain ", "x", "雨"])
@pytest.mark.hub
def test_enormous_text_is_refused_without_tokenising_it(qwen, unit, tokenised):
    text = unit * (20_000_000 // len(unit))
    with pytest.raises(TooLongError, match="The state"):
        qwen.encode({"log": text})
    with pytest.raises(TooLongError, match="Question 'q'"):
        qwen.encode("", Noul(instructions=text))
    with pytest.raises(TooLongError, match="The prompt"):
        qwen.prompter.raw.text(text)
    with pytest.raises(TooLongError, match="The chat"):
        qwen.prompter.raw.chat([("user", text)])
    assert sum(tokenised) < len(text) / 10


@pytest.mark.hub
def test_an_enormous_state_is_refused_without_copying_it(smol):
    request = Request(state={"log": ["rain " * 4_000_000]}, questions={"q": WET})
    tracemalloc.start()
    with pytest.raises(TooLongError, match="The state"):
        smol.prompter.encode(request)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.hub
def test_the_limit_on_distinct_tokens_is_exact(smol):
    rng = random.Random(4)
    for _ in range(30):
        stems = [" ".join(rng.choices(["wet", "dry"], k=rng.randint(1, 5))) for _ in range(12)]
        request = Request(state="x", questions={f"q{i}": Noul(instructions=s) for i, s in enumerate(stems)})
        prompt = smol.prompter.encode(request)
        distinct = len(prompt.prefix) + TokenTree(prompt.suffixes).tokens
        assert smol.prompter.encode(request, distinct) == prompt
        with pytest.raises(TooLongError, match=f"distinct tokens than the limit, {distinct - 1}"):
            smol.prompter.encode(request, distinct - 1)


@pytest.mark.hub
def test_questions_past_that_limit_are_not_tokenised(smol, tokenised):
    questions = {f"q{i}": Noul(instructions=f"{i} wet " * 500) for i in range(1024)}
    with pytest.raises(TooLongError, match="distinct tokens"):
        smol.prompter.encode(Request(state="", questions=questions), 10_000)
    assert 0 < sum(tokenised) < 2 * encoder.BATCH_CHARS


POLICY = "Refunds need a receipt.\n" * 40


@pytest.mark.parametrize(
    "shape",
    [
        lambda turns: {"policy": POLICY, "conversation": turns},
        lambda turns: [{"role": "system", "content": POLICY}, *turns],
        lambda turns: POLICY + "\n".join(turn["content"] for turn in turns),
    ],
    ids=["object", "list", "text"],
)
def test_a_grown_conversation_shares_all_up_to_the_last_cache_point(model, shape):
    rng = random.Random(3)
    turns = [{"role": "user", "content": f"{noise(rng, 90)} so {noise(rng, 1)}"} for _ in range(25)]
    prompts = [model.encode(shape(turns[:count])) for count in range(1, 26)]
    for earlier, later in pairwise(prompts):
        point = earlier.cache_points[-1]
        assert later.prefix[:point] == earlier.prefix[:point]
        assert len(model.prompter.decode(earlier.prefix[point:])) < 20 + len(wording.CRITERION)


def test_large_fields_end_in_cache_points(model):
    def encode(turns, tool):
        return model.encode({"id": 1, "policy": POLICY, "turns": ["hello there"] * turns, "tool": tool})

    first, other = encode(60, "ls"), encode(61, "rm")
    _, turns, end = first.cache_points
    texts = [model.prompter.decode(first.prefix[:point]) for point in first.cache_points]
    assert texts[0].count("Refunds") == 40 and "turns" not in texts[0]
    assert texts[1].count("hello") == 60 and "tool" not in texts[1]
    assert first.prefix[:turns] == other.prefix[:turns]
    assert first.prefix[:end] != other.prefix[:end]


@pytest.mark.hub
def test_cache_points_are_few_rising_and_inside_the_prefix(qwen):
    prompt = qwen.encode({f"field{i}": POLICY for i in range(10)})
    assert len(prompt.cache_points) == 4
    assert all(a < b for a, b in pairwise([0, *prompt.cache_points, len(prompt.prefix)]))
    assert qwen.encode("").cache_points == []
