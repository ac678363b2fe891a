"""One question, a table of actions, and a receipt: a decision that the caller's code can branch on."""

import logging
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from engine.datafiles.log import File
from engine.deciders.decider import Decider, adapted, require_decider
from engine.errors import NumericalError, SettingError
from engine.harness.cascade import sources_of
from engine.harness.deadline import awithin, within
from engine.harness.table import ActionTable, Row, check_action, is_number
from engine.receipts.recorded import Call
from engine.receipts.records import GateBranch, Receipts
from engine.schema import InvalidRequest, option_keys, parse_request, probabilities_of

logger = logging.getLogger("engine")


@dataclass(frozen=True)
class Verdict:
    """A gate's decision. `action` is None if it abstained. `receipt` is the id that a label refers to.

    `calibrated` says whether a calibration's fit applied to these probabilities.
    """

    action: str | None
    branch: GateBranch
    probabilities: dict[str, float] | None = None
    threshold: float | None = None
    error: BaseException | None = None
    receipt: str | None = None
    calibrated: bool = False


class Gate:
    """Asks `question` about a state, and takes the action of the first row of `table` that is met.

    name: of the gate, and the id of its question.
    table: rows of (option, threshold, action). If none is met the gate abstains.
    on_error: the action after any failure: of the state, the decider, the deadline or the receipt.
    deny_only: the only actions that the gate may take. It abstains in place of any other.
    deadline: in seconds. Work that misses it is cancelled.
    """

    def __init__(
        self,
        decider: Decider,
        name: str,
        question: Any,
        table: Iterable[Row],
        *,
        on_error: str,
        deny_only: Collection[str] | None = None,
        deadline: float | None = None,
        receipts: Receipts | File | None = None,
    ) -> None:
        require_decider(decider, "a gate")
        try:
            self.question = parse_request({"state": "", "questions": {name: question}}).questions[name]
        except InvalidRequest as error:
            raise SettingError(str(error)) from None
        self._table = ActionTable(self.question, table)
        check_action(on_error, "on_error")
        self._allowed = _allowed_actions({rule.action for rule in self._table.rules}, on_error, deny_only)
        if deadline is not None and not (is_number(deadline) and 0 < deadline < math.inf):
            raise SettingError(f"deadline must be a number of seconds above 0, not {deadline!r}")
        self.decider, self.name, self.on_error, self.deadline = decider, name, on_error, deadline
        self.receipts = receipts if receipts is None or isinstance(receipts, Receipts) else Receipts(receipts)

    def decide(self, state: Any, context: object = None) -> Verdict:
        """Decide on `state`. A failure gives `on_error`. `context` is any JSON, for the receipt alone."""
        call = Call(self.decider.name, context, questions={self.name: self.question})
        try:
            request = call.read({"state": state, "questions": call.questions})
            if self.deadline is None:
                call.reply = adapted(self.decider).answer(request)
            else:
                call.reply = within(self.deadline, adapted(self.decider).aanswer(request))
            verdict = self._judge(call)
        except BaseException as error:
            return self._fail(call, error)
        return self._record(call, verdict)

    async def adecide(self, state: Any, context: object = None) -> Verdict:
        """`decide` for an event loop. Cancelling the task stops the work."""
        call = Call(self.decider.name, context, questions={self.name: self.question})
        try:
            request = call.read({"state": state, "questions": call.questions})
            work = adapted(self.decider).aanswer(request)
            call.reply = await (work if self.deadline is None else awithin(self.deadline, work))
            verdict = self._judge(call)
        except BaseException as error:
            return self._fail(call, error)
        return self._record(call, verdict)

    def _judge(self, call: Call) -> Verdict:
        assert call.reply
        answer = call.reply.answers[self.name]
        probabilities, calibrated = probabilities_of(answer), answer.x_calibrated
        options = option_keys(self.question)
        if len(probabilities) != len(options) or not all(0 <= probabilities[key] <= 1 for key in options):
            raise NumericalError(f"{call.decider} did not give a probability for each option")
        source = sources_of(call.decider, call.reply)[self.name]
        rule = None if source["model"] == "null" else self._table.match(probabilities, source)
        if rule and rule.action in self._allowed:
            return Verdict(rule.action, "act", probabilities, rule.threshold, calibrated=calibrated)
        missed = self._table.missed(probabilities)
        return Verdict(None, "abstain", probabilities, missed, calibrated=calibrated)

    def _fail(self, call: Call, error: BaseException) -> Verdict:
        call.reply, call.error = None, error
        if isinstance(error, Exception):
            return self._record(call, self._error_verdict(error))
        self._record(call, Verdict(None, "error"))
        raise error  # the caller was cancelled or interrupted, and takes no action

    def _record(self, call: Call, verdict: Verdict) -> Verdict:
        if self.receipts is None:
            return verdict
        outcome = {"branch": verdict.branch, "action": verdict.action}
        try:
            id = call.record(
                self.receipts, gate=self.name, thresholds={self.name: verdict.threshold}, **outcome
            )
        except Exception as error:
            return self._error_verdict(error)
        return replace(verdict, receipt=id)

    def _error_verdict(self, error: Exception) -> Verdict:
        # Only these errors' messages are logged, because others could quote the state.
        detail = f": {error}" if isinstance(error, SettingError | OSError) else ""
        logger.warning("gate %r failed with %s%s", self.name, type(error).__name__, detail)
        # null is the switch that turns gates off, so not even a failure may change what the caller does.
        return Verdict(None if self.decider.name == "null" else self.on_error, "error", error=error)


def _allowed_actions(actions: set[str], on_error: str, deny_only: Collection[str] | None) -> set[str]:
    if deny_only is None:
        return actions
    if not isinstance(deny_only, list | tuple | set | frozenset) or actions.isdisjoint(deny_only):
        raise SettingError(f"deny_only must list the table's actions that deny, not {deny_only!r}")
    if unknown := set(deny_only) - actions - {on_error}:
        raise SettingError(f"deny_only names {unknown.pop()!r}, which is not an action of this gate")
    if on_error not in deny_only:
        raise SettingError(f"a deny-only gate cannot take {on_error!r} on error; it is not in deny_only")
    return set(deny_only)
