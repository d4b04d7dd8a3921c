"""A call of a write: the stages that take it to the point of being sent, and the answers that it may get instead.

Its caller drives those stages, since a write whose caller leaves before it is sent is skipped. `SentWrite` has the
stages from the send on, which go on without a caller.

Methods are called under the run's lock, unless they are async or say otherwise.
"""

import json
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from attrs import evolve

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.codec import dumps
from agentfsm.machine.definition import Actor
from agentfsm.machine.ledger import Action
from agentfsm.machine.step import StepKind, StepStatus
from agentfsm.machine.text import printable
from agentfsm.machine.write import WriteMachine, WriteStage
from agentfsm.runtime.base.errors import NotApproved, StepTimedOut
from agentfsm.runtime.base.functions import function_name, is_async
from agentfsm.runtime.base.task import DetachedTask, Errand
from agentfsm.runtime.steps.register import StepRegister
from agentfsm.runtime.steps.tool_call import TOOL_CALL
from agentfsm.runtime.writes.claim import Claim, Decision
from agentfsm.runtime.writes.identity import WriteTool
from agentfsm.runtime.writes.ledger import Ledger, Notice, Receipt
from agentfsm.runtime.writes.readable import digest_of_data, payload
from agentfsm.runtime.writes.replay import already_applied, applied_elsewhere, result_of
from agentfsm.runtime.writes.scope import Asker, Lost
from agentfsm.runtime.writes.sent import SentWrite

_POLL = 0.02
"""Seconds between looks at a write that another run has in flight."""


class _Noting(Errand):
    absorbs = (StepKind.READ,)


class Write(SentWrite):
    __slots__ = ("_likeness", "_may_be_left_unseen", "claim")

    _details: Any = None
    _notice: Notice | None = None
    _first: Write | None = None
    """The call that this one is a twin of."""

    def __init__(
        self,
        tool: WriteTool,
        ledger: Ledger,
        register: StepRegister,
        parent: DetachedTask,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        backend: Backend,
    ) -> None:
        """Called outside the lock, in the caller's task. An error of the user's `subject` or `approve` goes there."""
        spec, session, arguments = tool.spec, ledger.session, tool.parameters.bind(args, kwargs)
        subject, identity = tool.subject_of(arguments), tool.identify(arguments)
        approval = bool(arguments.give_to(spec.approve) if callable(spec.approve) else spec.approve)
        super().__init__(spec, register, parent, partial(spec.function, *args, **kwargs), backend)
        self.tool, self.ledger, self.identity, self.arguments = tool, ledger, identity, arguments
        self.context = copy_context()
        self._payload = payload(arguments.chosen) if spec.idempotent else None
        self.stages = WriteMachine(
            has_details=spec.details is not None, needs_approval=approval, tells=spec.on_uncertain == "tell"
        )
        served, scope = self.tool_call, tool.scope_of(subject, session.conversation, session.run_id)
        takes_a_value = not spec.returns.stream and (spec.returns.is_known or bool(served) or not backend.blocks_a_loop)
        around = frozenset([task.key for task in parent.lineage()])
        asker = Asker(identity, TOOL_CALL.get() is not None, served.answered if served else None, takes_a_value, around)
        facts = {"tool_name": spec.name, "subject": subject, "once": spec.once, **identity._asdict()}
        facts["lookup_function"] = tool.lookup_function
        facts["call_id"] = printable(str(served.id)) if served and served.id else None  # PostgreSQL stores no NUL.
        facts["call_mark"] = served.mark() if served and served.mark else None
        self.claim = Claim(self, ledger, asker, scope, facts)
        self._likeness = scope, identity, id(served and served.reply)
        self._may_be_left_unseen = not (backend.is_loop or asker.through_integration or parent.is_on_this_thread())

    async def carry_out(self) -> None:
        with self.attempt.lock:
            for task in self.parent.lineage():
                task.mark_began_write()
            if self._may_be_left_unseen and not self.closed:
                self.ledger.watch_caller(self, is_open=True)
        while not self.closed and self.stages.state is not WriteStage.SENDING:
            await _STAGES[self.stages.state](self)
        if not self.closed:
            await super().carry_out()

    async def _wait(self, begin: Callable[[Callable[[], None]], object]) -> None:
        """Until what `begin` starts calls back, or the step is closed."""
        with self.attempt.lock:
            if self.closed:
                return
            over = self.progress = Signal()
            begin(over.set)
        if not over.done:
            await self.caller_backend.wait(over)

    # Checking

    async def _check(self) -> None:
        await self._wait(self._begin_check)
        if self.stages.state is not WriteStage.CHECKING:
            return
        if self._first is not None and (twin := self._first.happened) is not None:
            self._answer(error=already_applied(twin, self.identity, self.tool.result_type))
        elif (decision := self.claim.decision) is not None and decision.lost is not None:
            self._answer_from(decision, decision.lost)

    def _begin_check(self, done: Callable[[], None]) -> None:
        stages, claim = self.stages, self.claim
        if not stages.tells:
            self.ledger.has_no_twins(self, self._likeness)
            if self._first is None or self._first.left or self._first.happened is None:
                self._first = self.ledger.first_of(self, self._likeness)
        if self._first is not None:
            if not self._first.closed:
                stages.take("wait")
            done()
        elif stages.tells and not stages.is_ready:
            stages.take("scope_free")
            done()
        else:
            action = claim.announce if stages.tells else claim.check(ready=stages.is_ready, details=self._details)
            self.ledger.session.submit(action, partial(self._checked, done), durable=stages.is_ready)

    def _checked(self, done: Callable[[], None], committed: bool | None, error: Exception | None) -> None:
        decision = self.claim.decision
        if decision is not None and decision.taken is not None:
            self.hold(decision.taken, to_send=decision.action is Action.SEND)
        if self.closed or not committed or decision is None:
            self.give_back()  # A commit that has failed may still have landed.
            if error is not None:
                self.attempt.root.fail(error)
            self.skip()
        elif decision.refusal is not None:
            self.skip(decision.refusal)
        elif decision.action is Action.SEND:
            self.key = self.key or (self.claim.new_key if self.stages.tells else None)
            self.stages.take("scope_free")
        elif decision.action is Action.WAIT:
            self.stages.take("wait")
        elif decision.action is Action.RECONCILE:
            self.stages.take("meet_doubt")
            self.reconcile()
        elif decision.lost is not None and decision.met is not None:
            self._take_lost(decision, evolve(decision.lost, effect=decision.met))
        done()

    def _take_lost(self, decision: Decision, lost: Lost) -> None:
        """This comes before the next commit, so that no other call is given the same result."""
        view, effect = self.claim.view, lost.effect
        self.key = effect.idempotency_key if view.is_ours(effect) else None
        if decision.action is Action.REPLAY:
            view.remove(effect)
            self.receipts = [Receipt(self.ledger, view, lost)]
        elif not effect.once or not view.is_barred_by(effect):
            told = view.untold_for(self.claim.asker)
            met = decision.lost if effect.digest == self.identity.digest else None
            told = told if met is None or met in told else [*told, met]
            self._notice = Notice(view, told, met, self.identity.is_same(effect))

    def _answer_from(self, decision: Decision, lost: Lost) -> None:
        """Called outside the lock, since restoring a result runs the user's validators."""
        attempt, declared, notice = self.attempt, self.tool.result_type, self._notice
        if attempt.all_phases:
            result = result_of(lost, declared) if self.claim.view.is_ours(lost.effect) else None
            with attempt.lock:
                for phases in attempt.all_phases:
                    phases.write_recalled(lost.effect, result)
        if not self.claim.view.is_ours(lost.effect):
            return self._answer(error=applied_elsewhere(lost.effect))
        self.happened = lost
        if decision.action is Action.REPLAY:
            return self._answer(result_of(lost, declared))
        error = already_applied(
            *(lost, self.identity, declared),
            others=notice.told if notice else (),
            sent_since=decision.timeline.sent_after(lost.effect),
            on_acknowledge=None if notice is None else partial(self.ledger.hear_acknowledged, notice),
        )
        return self._answer(error=error)

    def _answer(self, result: Any = None, error: Exception | None = None) -> None:
        with self.attempt.lock:
            if error is not None:
                self.skip(error)
            elif self.machine.state is StepStatus.PENDING:
                self.result = result
                self.fire("replay")
                self.close()

    def mark_delivered(self) -> None:
        super().mark_delivered()
        if self._notice is not None:
            self.ledger.told(self._notice, self.attempt)
            self._notice = None

    # Waiting

    async def _await_earlier(self) -> None:
        await self._wait(self._when_worth_a_look)
        with self.attempt.lock:
            self.stages.take("check_again")

    def _when_worth_a_look(self, done: Callable[[], None]) -> None:
        met = self.claim.decision and self.claim.decision.met
        awaited = self._first or (met and self.ledger.holder_of(met))
        if self.caller_backend.blocks_a_loop and not (awaited and awaited.caller_backend.blocks_a_loop):
            self.skip(self.would_block())
        elif awaited and awaited.closed:
            done()
        elif awaited:
            self.attempt.lock.next_change().then(done)
        else:
            self.attempt.call_at(self.attempt.clock.now() + _POLL, done)

    async def _await_reconciliation(self) -> None:
        await self._wait(lambda done: None if self.stages.state is WriteStage.SETTLING_EARLIER else done())

    # Getting ready

    async def _note_details(self) -> None:
        attempt, backend, details = self.attempt, self.caller_backend, self.spec.details
        assert details is not None
        deadline = attempt.clock.now() + self.spec.timeout
        noting = _Noting(
            attempt, function_name(details), partial(attempt.places.loop_for, backend), deadline=deadline, parent=self
        )
        with attempt.lock:
            if self.arguments is None:  # A stop has closed the step.
                return
            call = partial(self.arguments.give_to, details)
            self.adopt(noting)
            stays = not self.must_be_left_behind()
            if not stays:
                noting.launch(backend if backend.is_loop and is_async(details) else attempt.places.threads(), call)
        if stays:
            await noting.run(backend, call)
        await backend.wait(noting.reply)
        error = self._read_details(noting)
        with attempt.lock:
            self.disown(noting)
            self.stages.take("noted") if error is None else self.skip(error)

    def _read_details(self, noting: Errand) -> BaseException | None:
        if not noting.succeeded:
            timed_out = StepTimedOut(f"{self.name} was not sent: its details took longer than its timeout.")
            return timed_out if noting.interrupted else noting.error
        try:
            self._details = json.loads(dumps(noting.result))
        except (TypeError, ValueError, RecursionError) as error:
            return TypeError(f"{self.name} was not sent: its details can't be stored as JSON: {error}.")
        return None

    async def _seek_approval(self) -> None:
        if (arguments := self.arguments) is None:
            return
        shown = self.tool.digest_of(arguments)
        facts = {"subject": self.claim.subject, "details": self._details, "digest": digest_of_data(self.identity)}
        await self._wait(lambda done: self.ledger.questions.ask(self, arguments.chosen, **facts).then(done))
        changed = self.tool.digest_of(arguments) != shown
        with self.attempt.lock:
            if self.answer is None:
                self.skip()
            elif not self.answer.value:
                why = "" if self.answer.reason is None else f" The reason: {self.answer.reason}"
                self.skip(NotApproved(f"{self.name} was not approved, so it was not sent.{why}"))
            elif changed:
                self.skip(NotApproved(f"{self.name} was not sent: its arguments changed after approval was asked."))
            else:
                self.stages.take("approve", Actor.CALLER)

    @property
    def can_be_paused(self) -> bool:
        return self.stages.state is WriteStage.WAITING

    def close(self) -> None:
        if not self.closed:
            self.ledger.watch_caller(self, is_open=False)
            # A later call of the same model reply is still this one's twin, if this one has happened.
            if self.happened is None or self.tool_call is None or self.tool_call.reply is None:
                self.ledger.has_no_twins(self, self._likeness)
            if self.machine.started:  # Otherwise the commit of a check may still be on its way.
                del self.claim
            super().close()


_STAGES: dict[str, Callable[[Write], Any]] = {
    WriteStage.CHECKING: Write._check,
    WriteStage.WAITING: Write._await_earlier,
    WriteStage.SETTLING_EARLIER: Write._await_reconciliation,
    WriteStage.NOTING_DETAILS: Write._note_details,
    WriteStage.APPROVING: Write._seek_approval,
}
"""What the caller does in each stage before the send."""
