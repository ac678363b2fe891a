"""The official SDK and LangChain, calling a decider in this process."""

import asyncio
import gzip
import json

import httpx2
import langchain_typesafe
import pytest
import typesafe_sdk as sdk
from langchain.agents import create_agent, middleware
from langchain_core import decisions
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_typesafe.experimental import middleware as typesafe_middleware

from engine import BusyError, NumericalError, RequestError, SettingError, TooLongError, UnavailableError
from engine.deciders.decider import open_decider
from engine.harness.langchain import DecisionModel
from engine.harness.transport import DeciderTransport
from engine.readout import answer_from
from engine.schema import Response, Usage, parse_request
from tests.support.serving import BODY, REQUEST, ROUTE, StandIn, refusal, serving, tiny_engine

pytestmark = pytest.mark.filterwarnings("ignore:.*is in beta")

NOWHERE = "http://127.0.0.1:1"
STATE = {"note": "The tap in the café drips all night. " * 30}  # long enough for the SDK to compress it
QUESTIONS = {
    "leak": {"type": "noul", "instructions": "Is something leaking?", "criteria": {"true": "Water"}},
    "trade": {"type": "choice", "instructions": "Who comes?", "criteria": {"pipes": "Taps", "roof": None}},
    "harm": {"type": "score", "instructions": "How wet is it?", "criteria": ["dry", "damp", "flooded"]},
}


@pytest.fixture(autouse=True)
def stays_here(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # a developer's own setting would upload the run
    monkeypatch.setenv("TYPESAFE_BASE_URL", NOWHERE)
    monkeypatch.setenv("TYPESAFE_API_KEY", "unused")


class Wary:
    """Favours the first of two options when the state mentions production, and else the second."""

    name = "wary"

    def __init__(self, error=None):
        self.error, self.states = error, []

    def system_one(self, state, questions):
        if self.error:
            raise self.error
        self.states.append(state)
        first = 0.9 if "production" in json.dumps(state) else 0.1
        asked = parse_request({"state": state, "questions": questions}).questions
        answers = {name: answer_from(question, [first, 1 - first]) for name, question in asked.items()}
        return Response(model=self.name, usage=Usage(input_tokens=1), answers=answers)

    async def asystem_one(self, state, questions):
        return self.system_one(state, questions)


class Chat(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def in_classes_of(module):
    return {name: getattr(module, fields["type"].title())(**fields) for name, fields in QUESTIONS.items()}


def assert_is_the_engines(reply):
    def numbers(each):
        return [
            each.nouls["leak"].noul,
            each.choices["trade"].probabilities["pipes"],
            each.scores["harm"].score,
        ]

    direct = tiny_engine().system_one(STATE, QUESTIONS)
    assert numbers(reply) == pytest.approx(numbers(direct), abs=1e-4)
    assert reply.model == direct.model


@pytest.mark.hub
def test_the_sdk_calls_an_engine_and_leaves_it_open():
    transport = DeciderTransport(tiny_engine())

    async def ask():
        async with sdk.AsyncTypeSafeClient(transport=transport) as client:
            return await client.system_one(STATE, in_classes_of(sdk)), await client.models.list()

    with sdk.TypeSafeClient(transport=transport) as client:
        results = [(client.system_one(STATE, in_classes_of(sdk)), client.models.list())]
        with pytest.raises(sdk.TypeSafeBadRequestError, match="context"):
            client.system_one("drip " * 9000, QUESTIONS)
    for reply, listed in [*results, asyncio.run(ask())]:
        assert reply.request_id
        assert reply.raw_http_response.request.headers["content-encoding"] == "zstd"
        assert [model.name for model in listed.models] == [tiny_engine().name]
        assert_is_the_engines(reply)


def test_the_transport_refuses_as_the_server_does():
    stand_in, wary = StandIn(), Wary()
    here = httpx2.Client(base_url=NOWHERE, transport=DeciderTransport(wary))
    sendings = [
        (ROUTE, {"json": REQUEST | {"state": None}}),
        (ROUTE, {"content": b"{"}),
        (ROUTE, {"content": BODY, "headers": {"content-encoding": "zstd"}}),
        (ROUTE, {"files": {"request": BODY}}),
        ("/v1/other", {"content": BODY}),
    ]
    zipped = {"content": gzip.compress(BODY), "headers": {"content-encoding": "gzip"}}
    with serving(stand_in) as there:
        for route, sending in sendings:
            assert refusal(here.post(route, **sending)) == refusal(there.post(route, **sending))
        for error in (TooLongError, RequestError, BusyError, UnavailableError, NumericalError):
            stand_in.error = wary.error = error("why")
            ours, theirs = here.post(ROUTE, **zipped), there.post(ROUTE, **zipped)
            assert (refusal(ours), ours.json()) == (refusal(theirs), theirs.json())
            assert ours.headers.get("retry-after") == theirs.headers.get("retry-after")


@pytest.mark.hub
def test_the_decision_model_gives_the_engines_answers():
    model, request = DecisionModel(tiny_engine()), {"state": STATE, "questions": in_classes_of(decisions)}
    for reply in (model.invoke(request), asyncio.run(model.ainvoke(request))):
        assert_is_the_engines(reply)
        assert reply.usage["total_tokens"] > 0
    with pytest.raises(SettingError, match="open_decider"):
        DecisionModel("null")


def test_messages_reach_the_decider_with_their_tool_calls():
    call = {"id": "1", "name": "wipe", "args": {"path": "/srv", "type": "file"}}
    messages = (
        HumanMessage("Tidy up"),
        AIMessage("", tool_calls=[call]),
        ToolMessage("gone", tool_call_id="1"),
    )
    wary, questions = Wary(), {"leak": in_classes_of(decisions)["leak"]}
    DecisionModel(wary).invoke({"state": {"turns": messages, "call": call}, "questions": questions})
    (state,) = wary.states
    assert [turn["role"] for turn in state["turns"]] == ["user", "assistant", "tool"]
    assert "/srv" in json.dumps(state["turns"][1]["tool_calls"])
    assert state["call"] == call


IMAGE = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}


@pytest.mark.parametrize(
    ("state", "question", "cause"),
    [
        (HumanMessage([IMAGE]), decisions.Noul(instructions="Wet?"), "only text"),
        ({"photos": [IMAGE]}, decisions.Noul(instructions="Wet?"), "only text"),
        ("sink", decisions.Noul(instructions=[IMAGE]), "only text"),
        ("sink", decisions.Box(instructions="Where?"), "only text"),
        (json.loads("[" * 600 + "]" * 600), decisions.Noul(instructions="Wet?"), "64 levels"),
    ],
    ids=["message", "state", "question", "box", "deep"],
)
def test_the_decision_model_refuses_what_it_cannot_read(state, question, cause):
    with pytest.raises(RequestError, match=cause):
        DecisionModel(open_decider("null")).invoke({"state": state, "questions": {"q": question}})


@pytest.fixture(params=["langchain", "langchain-async", "langchain-typesafe", "langchain-typesafe-async"])
def framework(request):
    """Each package's middleware, the way to give it a decider, and the way to run an agent."""
    module = typesafe_middleware if "typesafe" in request.param else middleware

    def run(kind, decider, chat, tools, task, /, **settings):
        if module is middleware:
            made = getattr(module, kind)(classifier=DecisionModel(decider), **settings)
        else:
            made, transport = getattr(module, kind)(**settings), DeciderTransport(decider)
            made.classifier = langchain_typesafe.TypeSafeClassifier(
                client=httpx2.Client(transport=transport),
                async_client=httpx2.AsyncClient(transport=transport),
            )
        agent, start = create_agent(chat, tools, middleware=[made]), {"messages": [HumanMessage(task)]}
        return asyncio.run(agent.ainvoke(start)) if "async" in request.param else agent.invoke(start)

    return module, run


@pytest.mark.hub
def test_auto_mode_runs_only_the_calls_that_the_decider_finds_safe(framework):
    _, run = framework
    wiped = []

    def wipe(target: str) -> str:
        """Delete a folder."""
        wiped.append(target)
        return "gone"

    def agent(decider, *targets):
        calls = [{"id": target, "name": "wipe", "args": {"target": target}} for target in targets]
        chat = Chat(messages=iter([*(AIMessage("", tool_calls=[call]) for call in calls), "done"]))
        result = run("AutoModeMiddleware", decider, chat, [wipe], "Tidy up", tools=["wipe"])
        return [message for message in result["messages"] if isinstance(message, ToolMessage)]

    allowed, blocked = agent(Wary(), "scratch", "production")
    assert (wiped, allowed.status, blocked.status) == (["scratch"], "success", "error")
    assert "0.90" in blocked.content
    (judged,) = agent(tiny_engine(), "cache")
    assert ("cache" in wiped) == (judged.status == "success") == ("blocked" not in judged.content)


@pytest.mark.hub
def test_the_router_uses_the_model_that_the_decider_picks(framework):
    module, run = framework

    def route(decider, task):
        choices = {name: module.ModelChoice(Chat(messages=iter([name])), name) for name in ("strong", "fast")}
        settings = {"choices": choices, "instructions": "Which model?"}
        result = run("ModelRouterMiddleware", decider, Chat(messages=iter([])), [], task, **settings)
        assert result["messages"][-1].content == result["model_route"].choice
        return result["model_route"]

    assert [route(Wary(), task).choice for task in ("Migrate production", "Say hello")] == ["strong", "fast"]
    question = {
        "type": "choice",
        "instructions": "Which model?",
        "criteria": {"strong": "strong", "fast": "fast"},
    }
    direct = tiny_engine().system_one({"role": "user", "content": "Say hello"}, {"q": question})
    expected = pytest.approx(direct.choices["q"].probabilities, abs=1e-5)
    assert route(tiny_engine(), "Say hello").probabilities == expected
