"""The public class, on a real model and on tiny ones."""

import asyncio
import copy
import gc
import json
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
import torch
import typesafe_sdk
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.harness.shapes import random_model, shape_config
from engine import Choice, Engine, Noul, Score, files
from engine.errors import (
    BusyError,
    NumericalError,
    RequestError,
    SettingError,
    TooLongError,
    UnavailableError,
)
from engine.model.decoder import Decoder
from engine.prompt import Prompter
from engine.prompt.tokenizing.encoder import TextEncoder
from engine.readout.calibration import Calibration
from engine.schema import parse_request
from tests.conftest import SMOL
from tests.support.models import HYBRID, TINY, TOKEN_IDS, VOCAB, forked_prompts, tiny, unforked
from tests.support.tuned import checkpoints  # noqa: F401

STATE = {"note": "Water is pooling under the sink"}
QUESTIONS = {
    "leak": Noul(instructions="Is something leaking?"),
    "trade": Choice(
        instructions="Who should come?", criteria={"plumber": "Taps", "roofer": None, "other": None}
    ),
    "harm": Score(instructions="How wet is it?", criteria=["dry", "damp", "flooded"]),
}


def probabilities(reply):
    return {
        name: [answer.noul] if answer.type == "noul" else list(answer.probabilities.values())
        for name, answer in reply.answers.items()
    }


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name] == pytest.approx(theirs[name], abs=1e-4)


def load_tiny(folder, model=None, **options):
    (model or tiny("hybrid")).save_pretrained(folder)
    return Engine.load(folder, device="cpu", **{"dtype": "float32"} | options)


@pytest.fixture(scope="module")
def bytewise(checkpoints):  # noqa: F811
    with Engine.load(checkpoints["hybrid"], device="cpu", dtype="float32", tune=False) as engine:
        yield engine


class Gate:
    """Holds the device thread inside its next pass."""

    def __init__(self, monkeypatch):
        self.entered, self.open = threading.Event(), threading.Event()
        forward = Decoder.forward

        def held(*arguments):
            self.entered.set()
            assert self.open.wait(60)
            return forward(*arguments)

        monkeypatch.setattr(Decoder, "forward", held)


@pytest.mark.hub
def test_answers_are_transformers_label_probabilities(smol):
    prompt = smol.prompter.encode(parse_request({"state": STATE, "questions": QUESTIONS}))
    whole = [prompt.prefix + suffix for suffix in prompt.suffixes]
    logits = unforked(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), whole)
    assert np.abs(smol.next_token_logits(whole, range(smol.vocab)).numpy() - logits).max() < 1e-3
    readings = (row[ids] for row, ids in zip(logits, prompt.labels, strict=True))
    means = (np.mean(list(islice(readings, count)), axis=0) for count in prompt.suffix_counts)
    scaled = (torch.tensor(mean) / temperature for mean, temperature in zip(means, (1, 1, 2), strict=True))
    leak, trade, harm = (each.softmax(0).tolist() for each in scaled)
    # The last trade is a catch-all, which gains as much as the other two fail to part.
    gain = np.exp(1.5 * (1 - abs(trade[0] - trade[1]) / (trade[0] + trade[1])))
    trade = (np.multiply(trade, [1, 1, gain]) / (1 + (gain - 1) * trade[2])).tolist()
    reply = smol.system_one(STATE, QUESTIONS)
    assert_same(probabilities(reply), {"leak": leak[:1], "trade": trade, "harm": harm})
    assert reply.model == SMOL
    assert reply.usage.input_tokens == len({tuple(p[: end + 1]) for p in whole for end in range(len(p))})


def test_an_answer_depends_on_no_id_sibling_order_or_question_class(bytewise):
    together = probabilities(bytewise.system_one(STATE, QUESTIONS))
    assert_same(probabilities(bytewise.system_one(STATE, dict(reversed(QUESTIONS.items())))), together)
    wire = {"type": "noul", "instructions": "Is something leaking?"}
    for question in (wire, typesafe_sdk.Noul(instructions=wire["instructions"])):
        assert_same(probabilities(bytewise.system_one(STATE, {"x": question})), {"x": together["leak"]})


@pytest.mark.hub
def test_an_answer_depends_on_no_earlier_request(smol):
    paragraph = "The tenant wrote to the agent about the kitchen. " * 8
    x, y = paragraph + "All is dry.", paragraph + "The floor is under water."
    first, other, again = (
        smol.answer({"state": s, "questions": QUESTIONS}, scope="order") for s in (x, y, x)
    )
    assert_same(probabilities(again), probabilities(first))
    assert first.usage.x_cached_tokens == 0 < 80 < other.usage.x_cached_tokens <= again.usage.x_cached_tokens
    assert first.nouls["leak"].noul != other.nouls["leak"].noul


@pytest.mark.hub
def test_every_one_of_many_options_gets_a_probability(smol):
    reply = smol.system_one("", {"q": Choice(criteria={f"c{i}": None for i in range(40)})})
    values = probabilities(reply)["q"]
    assert len(values) == 40 and min(values) > 0 and sum(values) == pytest.approx(1)


def test_many_is_lazy_ordered_and_batched(bytewise):
    def request(i):
        return {"state": f"Order {i}", "questions": {f"q{i}": Noul(instructions="Late?")}}

    drawn, before = count(), bytewise.stats()
    replies = bytewise.system_one_many(map(request, drawn))
    first = list(islice(replies, 12))
    replies.close()
    assert [list(reply.answers) for reply in first] == [[f"q{i}"] for i in range(12)]
    assert next(drawn) < 200
    assert bytewise.stats()["passes"] - before["passes"] < 8
    assert_same(probabilities(first[7]), probabilities(bytewise.answer(request(7))))


def test_many_answers_what_came_before_a_bad_request(bytewise):
    replies = bytewise.system_one_many(
        [{"state": "x", "questions": QUESTIONS}, {"state": "x", "questions": {}}]
    )
    assert next(replies).answers.keys() == QUESTIONS.keys()
    with pytest.raises(RequestError):
        next(replies)
    replies = bytewise.system_one_many(
        map(json.loads, ['{"state": "", "questions": {"q": {"type": "noul", "instructions": "?"}}}', "{"])
    )
    assert list(next(replies).answers) == ["q"]
    with pytest.raises(json.JSONDecodeError):
        next(replies)


def test_the_async_call_gives_the_same_answer(bytewise):
    reply = asyncio.run(bytewise.asystem_one(STATE, QUESTIONS))
    assert_same(probabilities(reply), probabilities(bytewise.system_one(STATE, QUESTIONS)))


def test_the_prompt_writer_is_built_once(checkpoints, monkeypatch):  # noqa: F811
    built = []
    monkeypatch.setattr(files, "Prompter", lambda *a, **k: built.append(Prompter(*a, **k)) or built[-1])
    with Engine.load(checkpoints["llama"], device="cpu", tune=False) as engine:
        assert built == [engine.prompter] and engine.prompter.context == engine.context


def test_half_precision_logits_do_not_tie(tmp_path):
    with load_tiny(tmp_path, dtype="bfloat16") as engine:
        logits = engine.next_token_logits(forked_prompts(30, [5] * 90), [3])
    assert logits.dtype == torch.float32 and len(logits.unique()) == 90


def test_float16_overflow_is_an_error(tmp_path):
    model = copy.deepcopy(tiny("llama"))
    model.model.layers[0].mlp.up_proj.weight.data *= 1e5
    with (
        load_tiny(tmp_path, model, dtype="float16") as engine,
        pytest.raises(NumericalError, match="bfloat16"),
    ):
        engine.next_token_logits([[1, 2, 3]], [0, 1])


def test_token_input_is_checked_before_any_compute(tmp_path):
    with load_tiny(tmp_path, max_request_tokens=1100) as engine:
        for prompts, ids in (
            ([[1], []], [0]),
            ([[VOCAB]], [0]),
            ([[-1, 2]], [0]),
            ([[1.5]], [0]),
            ([[1]], [VOCAB]),
        ):
            with pytest.raises(RequestError):
                engine.next_token_logits(prompts, ids)
        for prompts in ([[1] * 1025], [[1] * 600, [2] * 501]):
            with pytest.raises(TooLongError):
                engine.next_token_logits(prompts, [0])
        assert engine.next_token_logits([], [0, 1]).shape == (0, 2)
        assert engine.stats()["passes"] == 0
        assert engine.next_token_logits([[1] * 1024, [2] * 76], [0]).shape == (2, 1)
        arrays = engine.next_token_logits(torch.tensor([[1, 2], [1, 3]]), np.array([5, 4, 5]))
        assert torch.equal(arrays, engine.next_token_logits([[1, 2], [1, 3]], [5, 4, 5]))


def test_many_threads_share_one_device_thread(tmp_path, monkeypatch):
    owners, forward = set(), Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *a: owners.add(threading.get_ident()) or forward(*a))
    requests = [forked_prompts(20 + 5 * seed, [2, 9], seed % 7) for seed in range(40)]
    with load_tiny(tmp_path) as engine, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompts: engine.next_token_logits(prompts, TOKEN_IDS), requests))
    assert len(owners) == 1
    for logits, prompts in zip(results, requests, strict=True):
        assert np.abs(logits.numpy() - unforked(tiny("hybrid"), prompts)).max() < 1e-3


def test_a_full_queue_refuses_and_cancelling_stops_the_work(tmp_path, monkeypatch):
    async def scenario(engine, gate):
        task = asyncio.create_task(engine.anext_token_logits([[1] * 1000], [0]))
        await asyncio.to_thread(gate.entered.wait)
        with pytest.raises(BusyError):
            engine.next_token_logits([[2]], [0])
        task.cancel()
        await asyncio.wait([task])
        gate.open.set()
        await engine.anext_token_logits([[2]], [0])

    with load_tiny(tmp_path, token_budget=50, max_queue=1) as engine:
        asyncio.run(scenario(engine, Gate(monkeypatch)))
        assert engine.stats()["computed_tokens"] == 1  # not even the pass under way was finished


def test_a_failed_device_fails_its_calls_and_says_so(tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("illegal memory access")

    with load_tiny(tmp_path) as engine:
        assert engine.unavailable is None
        monkeypatch.setattr(Decoder, "forward", broken)
        for _ in range(2):
            with pytest.raises(UnavailableError, match="illegal memory access"):
                engine.next_token_logits([[1]], [0])
        assert "illegal memory access" in engine.unavailable


def test_a_call_keeps_the_calibration_that_it_began_with(tmp_path, monkeypatch, bytewise):
    monkeypatch.setattr(bytewise, "_calibrated", None)  # puts the shared engine back afterwards
    first, second = (Calibration(setup=bytewise.setup, temperatures={"noul:2": t}) for t in (2.0, 3.0))
    foreign = Calibration(setup=bytewise.setup.model_copy(update={"precision": "float16"}))
    for name, calibration in {"first": first, "second": second, "foreign": foreign}.items():
        calibration.save(tmp_path / name)
    bytewise.load_calibration(tmp_path / "first")
    gate, questions = Gate(monkeypatch), {"leak": QUESTIONS["leak"]}
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(bytewise.system_one, "A pipe has burst", questions)
        gate.entered.wait()
        bytewise.load_calibration(tmp_path / "second")
        gate.open.set()
    assert call.result().x_calibration == first.digest
    with pytest.raises(SettingError, match="precision"):
        bytewise.load_calibration(tmp_path / "foreign")
    assert bytewise.system_one("A pipe has burst", questions).x_calibration == second.digest


def test_closing_finishes_the_calls_under_way(tmp_path, monkeypatch):
    engine, gate = load_tiny(tmp_path, token_budget=50), Gate(monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(engine.next_token_logits, [[1] * 200], [0])
        gate.entered.wait()
        closing = pool.submit(engine.close)
        gate.open.set()
        closing.result()
        assert call.result().shape == (1, 1)
    with pytest.raises(UnavailableError, match="closed"):
        engine.next_token_logits([[1]], [0])


def test_importing_the_engine_imports_no_torch():
    check = "import sys; from engine import Engine; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.hub
def test_a_growing_conversation_recomputes_little_and_shares_its_policy(tmp_path):
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    sizes = TINY | HYBRID | {"vocab_size": 49152, "max_position_embeddings": 8192}
    policy, rng = "Refund only unopened goods, and only with a receipt. " * 40, random.Random(0)
    with load_tiny(
        tmp_path, random_model(shape_config("Qwen3.5-4B", **sizes), "cpu", torch.float32)
    ) as engine:
        for conversation in range(2):
            messages, held = [], 0
            for _ in range(8):
                words = rng.choices(["my", "order", "is", "late", "42"], k=rng.choice([1, 12, 150]))
                messages.append({"role": "user", "content": " ".join(words)})
                request = parse_request(
                    {"state": {"policy": policy, "chat": messages}, "questions": QUESTIONS}
                )
                warm = engine.answer(request)
                assert warm.usage.x_cached_tokens >= max(held - 96, 400 * conversation)
                assert_same(
                    probabilities(warm), probabilities(engine.answer(request, scope=str(rng.random())))
                )
                held = len(engine.prompter.encode(request).prefix)


def test_a_bad_scope_is_refused_and_harms_nothing(bytewise):
    with pytest.raises(RequestError, match="scope"):
        bytewise.next_token_logits([[1]], [0], scope=42)
    assert bytewise.next_token_logits([[1]], [0], scope="\ud800").shape == (1, 1)


@pytest.mark.hub
def test_a_cancelled_call_stops_tokenising(smol, monkeypatch):
    started, resume, batches = threading.Event(), threading.Event(), []
    spell_out = TextEncoder._spell_out

    def held(encoder, ids):
        batches.append(ids)
        started.set()
        assert resume.wait(60)
        return spell_out(encoder, ids)

    async def abandon():
        task = asyncio.create_task(smol.asystem_one(" " * 300_000, QUESTIONS))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])
        resume.set()

    monkeypatch.setattr(TextEncoder, "_spell_out", held)
    asyncio.run(abandon())  # waits for the tokenising thread to end
    assert len(batches) == 1


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_is_answered_and_the_process_ends(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    script = f"""
import threading
from engine import Engine
engine = Engine.load({str(tmp_path)!r}, tune=False)
def late():
    threading.main_thread().join()
    print(*engine.next_token_logits([[1]], [0, 1]).shape)
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "1 2\n"


@pytest.mark.parametrize("closed", [True, False])
def test_the_model_is_freed_when_closed_or_dropped(closed, tmp_path):
    engine = load_tiny(tmp_path)
    engine.next_token_logits([[1] * 100], [0])
    weights = weakref.ref(engine._worker.scheduler.runner.decoder.weights)
    if closed:
        engine.close()
    else:
        del engine
    gc.collect()
    assert weights() is None
