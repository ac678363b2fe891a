"""Option orders, and the labels and names that each one reads."""

import random
import re
from itertools import product

import numpy as np
import pytest
from pytest import approx
from transformers import AutoTokenizer

from engine.errors import TooLongError
from engine.prompt import Prompter
from engine.prompt.listing import option_orders
from engine.readout import read_answers
from engine.schema import Choice, Noul, Request, Score, probabilities_of
from engine.schema.prompt_choices import DEFAULT_CHOICES
from engine.tokens import TokenTree, shared_length
from tests.support.qwen_vocab import qwen_folder

pytestmark = pytest.mark.hub  # the Qwen vocabulary is downloaded

WET = Noul(instructions="Is it wet?")
TRADES = Choice(instructions="Who comes?", criteria={"roof": "Tiles", "pipes": None, "wiring": None})
HARM = Score(instructions="How bad?", criteria=["dry", "damp", "flooded"])
THINGS = "door window roof pipe floor wall lamp sink gate fence table chair bed car"
JOBS = [f"{verb}_{thing}" for verb, thing in product(["fix", "paint"], THINGS.split())]


@pytest.fixture(scope="module")
def tokenizer(request):
    return AutoTokenizer.from_pretrained(qwen_folder(request.config.cache.mkdir("qwen")))


@pytest.fixture(scope="module")
def prompters(tokenizer):
    return {orders: Prompter(tokenizer, 32768, orders) for orders in (None, 1, 2, 5)}


def ask(prompter, question, **limit):
    return prompter.encode(Request(state="The tap drips", questions={"q": question}), **limit)


def readings(prompter, question):
    """The text of each reading's suffix, and of its labels."""
    prompt = ask(prompter, question)
    assert prompt.suffix_counts == [len(prompt.suffixes)]
    return [
        (prompter.decode(suffix), [prompter.decode([token]).strip() for token in labels])
        for suffix, labels in zip(prompt.suffixes, prompt.labels, strict=True)
    ]


def choice(names):
    return Choice(instructions="Which job?", criteria=dict.fromkeys(names))


@pytest.mark.parametrize("kind", ["choice", "score"])
def test_orders_are_distinct_permutations_as_many_as_there_can_be(kind):
    for options, wanted in product(range(1, 11), [*range(1, 23), 10**12]):
        orders = option_orders(kind, options, wanted)
        most = options if options <= 2 else 2 if kind == "score" else 2 * options
        assert len(set(orders)) == len(orders) == min(wanted, most)
        assert all(sorted(order) == list(range(options)) for order in orders)


def test_an_even_number_of_orders_gives_every_option_the_same_mean_place():
    for options, wanted in product(range(2, 12), range(2, 24, 2)):
        places = np.argsort(option_orders("choice", options, wanted))
        assert places.mean(0) == approx((options - 1) / 2)


def listings(prompter, question):
    """The text after the instructions in each of a question's distinct suffixes."""
    texts = (text.split("<|im_end|>")[0].split("\n", 2)[-1] for text, _ in readings(prompter, question))
    return list(dict.fromkeys(texts))


def answer(prompter, question, logit_of):
    """The probabilities from a model that gives each label the logit `logit_of(suffix, label)`."""
    rows = [np.array([logit_of(text, x) for x in labels]) for text, labels in readings(prompter, question)]
    return probabilities_of(read_answers({"q": question}, [rows], ask(prompter, question).corrections)["q"])


def likes(words, logit=9.0):
    """A model that picks the line with these words."""
    return lambda text, label: logit * bool(re.search(rf"^{label}\. {words}", text, re.MULTILINE))


def test_the_default_orders(prompters):
    prompter = prompters[None]
    assert listings(prompter, WET) == ["Answer Yes or No."]
    assert listings(prompter, TRADES) == [
        "A. roof: Tiles\nB. pipes\nC. wiring",
        "A. wiring\nB. pipes\nC. roof: Tiles",
    ]
    assert listings(prompter, HARM) == ["A. flooded\nB. damp\nC. dry", "A. dry\nB. damp\nC. flooded"]
    assert len(listings(prompter, Choice(criteria=dict.fromkeys(JOBS, "A job")))) == 1


def test_a_noul_is_read_by_its_words_in_any_order(prompters):
    assert listings(prompters[2], WET) == ["Answer Yes or No.", "Answer No or Yes."]
    assert [labels for _, labels in readings(prompters[2], WET)] == [["Yes", "No"], ["yes", "no"]] * 2


@pytest.mark.parametrize("keys", [("yes", "no"), ("No", "Yes"), ("true", "false"), ("FALSE", "TRUE")])
def test_a_choice_between_yes_and_no_is_asked_as_the_noul_however_it_is_spelt(prompters, keys):
    yes = next(key for key in keys if key.lower() in ("yes", "true"))
    question = Choice(instructions="Wet?", criteria={key: "Damp" if key == yes else None for key in keys})
    noul = Noul(instructions="Wet?", criteria={"true": "Damp"})
    assert ask(prompters[None], question).suffixes == ask(prompters[None], noul).suffixes
    assert answer(prompters[None], question, lambda _, label: 9.0 * (label.lower() == "yes"))[yes] > 0.99


def test_a_key_that_is_a_letter_is_its_own_label(prompters):
    question = Choice(instructions="Which?", criteria={"tie": None, "B": "Second", "a": "First"})
    assert listings(prompters[None], question) == [
        "C. tie\nB. Second\nA. a: First",
        "A. a: First\nB. Second\nC. tie",
    ]
    assert answer(prompters[None], question, likes("Second"))["B"] > 0.99
    assert listings(prompters[None], choice(["a", "A"])) == ["A. a\nB. A", "A. A\nB. a"]


@pytest.mark.parametrize(
    "key",
    ["none of the above", "None_of_these", "none_of_above", "None of the above.", "OTHER", "something-else"],
)
def test_a_catch_all_ends_every_order_and_gains_only_when_the_others_tie(prompters, key):
    question = choice(["billing", key, "bugs", "delivery"])
    assert all(text.endswith(f"D. {key}") for text in listings(prompters[5], question))
    assert len(listings(prompters[5], question)) == 5
    sure = answer(prompters[None], question, likes("bugs"))
    assert sure["bugs"] > 0.999 and sure[key] == approx(sure["billing"], rel=0.01)
    tied = answer(prompters[None], question, lambda *_: 0.0)
    assert tied[key] == approx(tied["bugs"] * np.exp(DEFAULT_CHOICES.catch_all_bias))
    assert answer(prompters[None], question, likes(key))[key] > 0.999


@pytest.mark.parametrize(
    "keys", [["none", "low", "high"], ["spam", "other"], ["a cat", "other", "others"], ["x1", "x2", "mother"]]
)
def test_keys_that_are_not_one_catch_all_beside_several_options_get_nothing(prompters, keys):
    tied = answer(prompters[None], choice(keys), lambda *_: 0.0)
    assert list(tied.values()) == approx([1 / len(keys)] * len(keys))


def test_a_score_is_softened(prompters):
    levels = list(answer(prompters[None], HARM, likes("dry", 2.0)).values())
    assert np.log(levels[0] / levels[1]) == approx(2.0 / DEFAULT_CHOICES.score_temperature)


@pytest.mark.parametrize("orders", [None, 1, 2, 5])
@pytest.mark.parametrize("size", [1, 2, 7, 26, 27, 255])
def test_a_model_that_picks_an_options_label_picks_that_option(prompters, orders, size):
    rng = random.Random(size)
    names = [f"{rng.choice(JOBS)}{number}" for number in range(size)]
    for question in [choice(names), Score(criteria=names[:10])]:
        right = rng.randrange(len(question.criteria))
        rows = []
        for text, labels in readings(prompters[orders], question):
            line = re.search(rf"^(\w+)\. {names[right]}\b", text, re.MULTILINE)
            rows.append(np.array([9.0 * bool(line and label == line[1]) for label in labels]))
        answer = read_answers({"q": question}, [rows])["q"]
        assert np.argmax(list(probabilities_of(answer).values())) == right
        assert sum(row[right] > 0 for row in rows) >= len(rows) / 2


def test_two_orders_cancel_a_leaning_to_the_top_of_the_list(prompters):
    for question in [WET, TRADES, HARM]:
        lean = {"A": 4.0, "B": 2.0}
        rows = [np.array([lean.get(x, 0) for x in labels]) for _, labels in readings(prompters[2], question)]
        probabilities = list(probabilities_of(read_answers({"q": question}, [rows])["q"]).values())
        assert probabilities == approx([1 / len(probabilities)] * len(probabilities))


@pytest.mark.parametrize("names", [["billing", "bugs"], ["Billing", "Bugs"], ["paywall software", "none"]])
def test_only_letters_are_read_so_a_keys_first_token_cannot_decide(prompters, names):
    assert [labels for _, labels in readings(prompters[None], choice(names))] == [["A", "B"], ["B", "A"]]


def test_many_options_are_labelled_by_their_own_words_and_read_as_keywords(prompters):
    (text, labels), again, (bare, firsts), (_, lasts) = readings(prompters[None], choice(JOBS))
    assert again == (text, labels)
    assert len(set(labels)) == len(JOBS)
    assert all(label.lower() in name.split("_") for label, name in zip(labels, JOBS, strict=True))
    assert bare.startswith("\nWhich job?<|im_end|>") and bare.endswith("Keywords:")
    assert list(map("_".join, zip(firsts, lasts, strict=True))) == JOBS


def test_a_few_names_without_a_word_do_not_cost_the_others_their_keywords(prompters):
    *_, (_, lasts) = readings(prompters[None], choice(["w2", "", *JOBS]))
    assert lasts[:3] == ["w", "", "door"]


def test_a_names_label_does_not_depend_on_its_place(prompters):
    (_, forward), (_, backward) = (readings(prompters[1], choice(JOBS[::step]))[0] for step in (1, -1))
    assert forward == backward[::-1]


@pytest.mark.parametrize(
    "criteria",
    [
        dict.fromkeys(JOBS) | {"fix_door": "Any hinge"},
        dict.fromkeys(f"job {number}" for number in range(30)),
        dict.fromkeys(map(str, range(30))),
    ],
    ids=["described", "numbered", "wordless"],
)
def test_keywords_are_not_read_where_the_names_are_not_the_whole_story(prompters, criteria):
    [(_, labels)] = readings(prompters[None], Choice(criteria=criteria))
    assert len(set(labels)) == len(criteria)


@pytest.mark.parametrize("question", [WET, TRADES, HARM, choice(JOBS)])
def test_orders_branch_after_the_wording_and_count_against_the_limit(prompters, question):
    one, two = ask(prompters[1], question), ask(prompters[2], question)
    assert one.prefix == two.prefix
    shared = min(shared_length(two.suffixes[0], suffix) for suffix in two.suffixes)
    assert question.instructions[:-1] in prompters[2].decode(two.suffixes[0][:shared])
    distinct = len(two.prefix) + TokenTree(two.suffixes).tokens
    assert ask(prompters[2], question, max_tokens=distinct) == two
    assert ask(prompters[1], question, max_tokens=distinct - 1) == one
    with pytest.raises(TooLongError, match="distinct tokens"):
        ask(prompters[2], question, max_tokens=distinct - 1)


def test_the_version_names_the_wording_and_the_orders(prompters):
    versions = {prompter.version for prompter in prompters.values()}
    assert len(versions) == len(prompters)
    assert all(version.startswith(f"{DEFAULT_CHOICES.version}/") for version in versions)
