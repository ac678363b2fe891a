"""Any decider as a LangChain decision model. It needs the `langchain` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.decisions import BaseDecisionModel, ClassifierResponse, Question, State
from langchain_core.messages import BaseMessage, convert_to_openai_messages, is_data_content_block
from pydantic import Field

from engine.deciders.decider import Decider, require_decider
from engine.errors import RequestError
from engine.options import MAX_DEPTH

# What LangChain's media blocks become in a converted message, if they change at all.
_CONVERTED_MEDIA = ("image_url", "input_audio", "file")


class DecisionModel(BaseDecisionModel):
    """Lets LangChain's middleware call a decider, which the caller must still close."""

    decider: Any = Field(exclude=True, repr=False)

    def __init__(self, decider: Decider, **fields: Any) -> None:
        require_decider(decider, "DecisionModel")
        super().__init__(**{"model": decider.name, "decider": decider, **fields})

    @property
    def _provider(self) -> str:
        return "forkscore"

    def _classify(self, state: State, questions: dict[str, Question]) -> ClassifierResponse:
        reply = self.decider.system_one(_plain(state), _wire(questions))
        return ClassifierResponse.model_validate(reply.model_dump())

    async def _aclassify(self, state: State, questions: dict[str, Question]) -> ClassifierResponse:
        reply = await self.decider.asystem_one(_plain(state), _wire(questions))
        return ClassifierResponse.model_validate(reply.model_dump())


def _wire(questions: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(question.model_dump() if hasattr(question, "model_dump") else question)
        for name, question in questions.items()
    }


def _plain(value: Any, depth: int = 0) -> Any:
    """Messages become JSON, tool calls included. What is too deep is left for the decider to refuse."""
    if isinstance(value, BaseMessage):
        value = convert_to_openai_messages(value)
    if depth > MAX_DEPTH or isinstance(value, str | bytes):
        return value
    if isinstance(value, Mapping):
        if _is_media(value):
            raise RequestError(f"There is a block of type {value['type']!r}, and this engine reads only text")
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item, depth + 1) for item in value]
    return value


def _is_media(block: Mapping[str, Any]) -> bool:
    kind = block.get("type")
    if not isinstance(kind, str) or kind in ("text", "text-plain"):
        return False
    return is_data_content_block(dict(block)) or (kind in _CONVERTED_MEDIA and kind in block)
