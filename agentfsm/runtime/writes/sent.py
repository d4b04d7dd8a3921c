"""A write from the moment that it holds an entry: its answer, its reconciliation if there is none, and its verdict.

These stages go on when the caller leaves, so callbacks drive them.

Invariants:
- An entry that the write holds is released exactly once, with a `Finding`, and before the step closes.
- A confirmed write's result either gets a `Receipt`, which its caller takes, or is lost at once.

Who wins a race: the call's own late answer settles the write, unless its compensation has begun.

Methods are called under the run's lock, unless they are async or say otherwise.
"""

from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from attrs import evolve

from agentfsm.concurrency.backends import THREAD, Backend
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.effects import Effect, EffectTrigger, Finding, NotApplied
from agentfsm.machine.step import StepKind, StepStatus
from agentfsm.machine.write import WriteMachine, WriteStage
from agentfsm.runtime.base.errors import MayHaveHappened, Refused
from agentfsm.runtime.base.task import Interruption, TaskState
from agentfsm.runtime.steps.arguments import Arguments
from agentfsm.runtime.steps.source import is_stream
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.writes.identity import Identity, WriteTool
from agentfsm.runtime.writes.ledger import Ledger, Receipt
from agentfsm.runtime.writes.readable import is_intact, payload
from agentfsm.runtime.writes.reconciliation import UNKNOWN, Conclusion, Means, Reconciliation
from agentfsm.runtime.writes.replay import already_applied, replayable_form, stored_form
from agentfsm.runtime.writes.scope import NO_RESULT, Loss, Lost, ScopeView

_RECONCILING = (WriteStage.RECONCILING, WriteStage.SETTLING_EARLIER)
_MOST_OUTPUT_SHOWN = 4000


class SentWrite(Step):
    """The later half of `Write`, which makes it."""

    __slots__ = ("_payload", "arguments", "context", "identity", "ledger", "stages", "tool")

    absorbs = (StepKind.READ,)
    tool: WriteTool
    ledger: Ledger
    identity: Identity
    stages: WriteMachine
    arguments: Arguments | None
    context: Context | None
    _payload: Any
    """For an idempotent write: a copy of its arguments from before the send."""
    held: Effect | None = None
    """The entry that it has in flight: its own, or an earlier one that it reconciles."""
    happened: Lost | None = None
    """The confirmed write that answers this call: its own, or an earlier one."""
    progress: Signal | None = None
    """What its caller waits for before the send."""
    _sent: Effect | None = None
    _text: str | None = None
    _caller_suspected = False
    _outputs: tuple[Callable[[], str], ...] = ()
    _reconciliation: Reconciliation | None = None

    @property
    def needs_a_loop(self) -> bool:
        return self.stages.state in _RECONCILING and self.caller_backend.is_loop

    @property
    def is_being_sent(self) -> bool:
        return self.stages.state is WriteStage.SENDING

    def outer_deadline(self) -> float:
        return self.attempt.machine.deadline

    # The entry

    def _view_of(self, effect: Effect) -> ScopeView:
        """An entry that holds the run's phases may be from another scope than the call's own."""
        return self.ledger.view_of(effect.scope, once=bool(effect.once))

    def hold(self, effect: Effect, *, to_send: bool) -> None:
        self.held = effect
        self.ledger.set_holder(effect, self)
        self._view_of(effect).hold(effect, to_send=to_send)
        if to_send:
            self._sent, self.key = effect, effect.idempotency_key
            if self._caller_suspected:
                self.suspect_caller()

    def suspect_caller(self) -> None:
        """A model call has begun, so a caller that runs this write on another thread may have given up on it."""
        self._caller_suspected = True
        if self.held is not None:
            self._view_of(self.held).leave_unattended(self.held, whole_scope=self.spec.subject is not None)

    def give_back(self) -> None:
        """Releases an entry that it has taken but not used."""
        if self.held is None:
            return
        if self.held is not self._sent:
            self._release(EffectTrigger.DOUBT)
        elif self.held.key_reused:
            self._release(EffectTrigger.RULE_OUT, key_reused=False)
        else:
            self._release(EffectTrigger.DECLINE)
        self.ledger.session.flush_soon()

    def _release(self, trigger: EffectTrigger, result: Any = NO_RESULT, /, **changes: Any) -> Effect:
        held, session = self.held, self.ledger.session
        assert held is not None
        view = self._view_of(held)
        finding, now = Finding(held, trigger, changes), session.store_time()
        effect = finding.applied_to(held, now) or held
        self.held = None
        self.ledger.drop_holder(held, self)
        session.record(finding)
        is_own = trigger is EffectTrigger.CONFIRM and held is self._sent
        is_awaited = is_own and not self.left and not self.closed
        view.note(effect, now, result, awaited=is_awaited)
        if is_own:
            self.happened = happened = Lost(effect, result=result)
        if is_awaited:
            self.receipts = [*(self.receipts or ()), Receipt(self.ledger, view, happened)]
            if self._caller_suspected:
                view.lose(Lost(effect, Loss.PERHAPS, result), whole_scope=self.spec.subject is not None)
        for phases in self.attempt.all_phases:
            phases.write_settled(effect, None if result is NO_RESULT else result)
        self.attempt.lock.changed()
        return effect

    # The answer

    def exit(self, value: Any, error: BaseException | None) -> None:
        if error is None and self.source is None and not self.stages.tells:
            self._text = replayable_form(value, self.tool.result_type)
        super().exit(value, error)

    def outlives_call(self, value: Any) -> bool:
        streams = is_stream(value, StepKind.WRITE)
        self.spec.returns.saw_value(is_stream=streams)
        return streams

    @property
    def _own_verdict(self) -> EffectTrigger:
        return EffectTrigger.CONFIRM if self.error is None else EffectTrigger.DECLINE

    def _declined(self) -> bool:
        """Whether the function has said that it applied nothing. A nested write's word is not its own."""
        error, turned_down = self.error, self.tool_call and self.tool_call.turned_down
        if error is None or error is self.passed_on or self.receipts:
            return False
        return isinstance(error, (NotApplied, *self.spec.not_applied)) or bool(turned_down and turned_down(error))

    def conclude(self) -> None:
        error = self.error
        if error is None and self.state is TaskState.ENDED:
            self.fire("succeed")
        elif self._declined():
            self.fire("decline", error=type(error))
            self.raises = error
        elif isinstance(error, Exception) and not self.interrupted:
            self.fire("fail", error=type(error))
        else:
            self.fire(self.interrupted or Interruption.CANCEL)
        if self.machine.state is StepStatus.EFFECT_UNCERTAIN:
            self._go_unanswered(error)
        else:
            self.stages.take("answered")
            self._settle(self._own_verdict, self.result, self._text)

    def _go_unanswered(self, error: BaseException | None) -> None:
        self.stages.take("unanswered")
        own_error = None if self.interrupted or isinstance(error, Refused) else error
        if self.stages.tells:
            self.raises = self._may_have_happened() if own_error is None and not self.attempt.unwinding else own_error
            return self.close()
        self.reconcile()
        if not isinstance(own_error, Exception | None) and not self.caller_backend.is_cancel(own_error):
            self.attempt.stop_for(own_error)  # Ctrl-C, or a test's failure: the agent would not have gone on.
        return None

    def note_output(self, output: Callable[[], str]) -> None:
        if self.stages.tells:
            self._outputs += (output,)

    def _may_have_happened(self) -> MayHaveHappened:
        why = self.timed_out_message() if self.interrupted is Interruption.TIME_OUT else f"{self.name} was cut short."
        output = "".join([printed() for printed in self._outputs])
        shown = f" Its output so far:\n{output[-_MOST_OUTPUT_SHOWN:]}" if output else ""
        return MayHaveHappened(
            f"{why} It may have happened, wholly or in part: check before you repeat it.{shown}", output
        )

    def conclude_late(self) -> None:
        inquiry = self._reconciliation
        means = inquiry and inquiry.means
        if self.machine.state is not StepStatus.EFFECT_UNCERTAIN or self._sent is None or means is Means.UNDOING:
            return
        if self.error is None or (self._declined() and means is not Means.RESEND):
            self.held = self._sent
            self._conclude_with((self._own_verdict, self.result), self._text)
            self.ledger.session.flush()
            if inquiry is not None:
                inquiry.stop()

    # Reconciling

    def reconcile(self) -> None:
        held, arguments = self.held, self.arguments
        assert held is not None and arguments is not None and self.context is not None
        self._view_of(held).leave_unattended(held)
        self.attempt.fire("uncertain_effect")
        if held.tool_name != self.name:
            self.attempt.add_hint(f"{self.name} was held, since the phase depends on whether {held.title} happened.")
            return self._conclude_with(UNKNOWN)
        if not self.identity.may_settle(held):
            self.attempt.add_hint(
                f"Another function named {self.name} made that write, so only its lookup can settle it."
            )
            return self._conclude_with(UNKNOWN)
        may_resend = self.identity.is_same(held) and not self.spec.returns.stream
        intact = (lambda: is_intact(self._payload, payload(arguments.chosen))) if may_resend else None
        inquiry = self._reconciliation = Reconciliation(self, held, self.ledger.session.store_time, intact)
        backend = self.caller_backend if self.caller_backend.is_loop else THREAD
        return backend.spawn(partial(self._inquire, inquiry, arguments, backend), self.context.copy())

    async def _inquire(self, inquiry: Reconciliation, arguments: Arguments, backend: Backend) -> None:
        conclusion, text, digest_after = UNKNOWN, None, None
        try:
            digest_after = self.tool.digest_of(arguments)
            conclusion = await inquiry.conclusion(backend)
            text = stored_form(conclusion[1]) if conclusion[0] is EffectTrigger.CONFIRM else None
        except BaseException:  # Its event loop is shutting down.
            self.attempt.lock.post(partial(inquiry.stop, at_once=True))
        with self.attempt.lock:
            if self._reconciliation is inquiry and self.stages.state in _RECONCILING:
                self._conclude_with(conclusion, text, digest_after)

    def _conclude_with(self, conclusion: Conclusion, text: str | None = None, digest_after: str | None = None) -> None:
        """For the entry that it holds. The step itself moves only if that entry is its own."""
        trigger, result = conclusion
        if self.held is self._sent and trigger is EffectTrigger.CONFIRM:
            self.result = result
            self.fire("confirm")
        elif self.held is self._sent and trigger is not EffectTrigger.DOUBT:
            undone = trigger is EffectTrigger.COMPENSATE
            self.fire("compensate" if undone else "rule_out")
            how = "has been undone" if undone else "was not applied"
            self.raises = NotApplied(f"{self.name} gave no answer, and {how}. It is safe to call it again.")
        self._settle(trigger, result, text, digest_after)

    def _settle(self, trigger: EffectTrigger, result: Any, text: str | None, digest_after: str | None = None) -> None:
        attempt, changes = self.attempt, dict[str, Any](result=text)
        if self.held is None:  # It is declared "tell", and has no entry.
            return self.close()
        if self.held is self._sent and (trigger is not EffectTrigger.CONFIRM or self.stages.state in _RECONCILING):
            changes["error"] = type(self.error).__name__ if isinstance(self.error, Exception) else None
            changes["digest_after"] = None if digest_after == self.identity.digest else digest_after
        if (
            self.stages.state in _RECONCILING
            and self._reconciliation
            and (lookup := self._reconciliation.take_lookup())
        ):
            changes["lookups"] = self.held.lookups_with(lookup)
        effect = self._release(trigger, result if self.source is None else NO_RESULT, **changes)
        attempt.set_uncertain(effect, trigger is EffectTrigger.DOUBT)
        if trigger is EffectTrigger.DOUBT and effect.tool_name == self.name:
            self._advise()
        if self.stages.take("settled"):
            if self.source is not None and self.happened is not None:  # The rest of the stream is lost.
                self.raises = already_applied(Lost(effect, result=result), self.identity, Any)
            attempt.end_lookup(known=trigger is not EffectTrigger.DOUBT)
        return self._go_on_after_verdict()

    def _go_on_after_verdict(self) -> None:
        if self.stages.state is WriteStage.CHECKING:
            self.ledger.session.flush_soon()
            if self.left or self.attempt.machine.stop_reason is not None:
                self.skip()
            elif self.progress is not None:
                self.progress.set()
        elif self.attempt.unwinding:  # The run's last commit will store the verdict.
            self.close()
        elif self.stages.state is WriteStage.STORING:
            self.ledger.session.flush(self.close)

    def _advise(self) -> None:
        spec = self.spec
        if spec.reconcile is None and spec.compensate is None:
            self.attempt.add_hint(
                f"Give {self.name} reconcile= to look such a write up, not_applied= for the errors that prove that "
                'nothing happened, or on_uncertain="tell" if the model can check for itself.'
            )
        if self.tool.hint:
            self.attempt.add_hint(self.tool.hint)
        if self.ledger.session.conversation is None and not spec.once:
            self.attempt.add_hint(
                f"A new run would send {self.name} again. To hold it, give runs a conversation=, or the write once=."
            )

    # Stopping

    def skip(self, error: BaseException | None = None) -> None:
        if self.stages.state not in _RECONCILING:
            super().skip(error)

    def halt(self) -> None:
        self.drain()
        if self.source is not None and self.source.is_idle:
            # The stream is waiting for a consumer that has been stopped, so close it now.
            self.cut_off(self.attempt.grace / 2)
        if self.stages.state is WriteStage.STORING:
            self.close()

    def mark_left(self) -> None:
        """A write goes on without its caller, so it still waits for the steps that it has called."""
        self.left = True
        self.mark_undelivered()
        if self.held is not None:
            self._view_of(self.held).leave_unattended(self.held)

    def carry_on_alone(self) -> None:
        if self.source is not None or (self.running and self.backend is None):  # These can't go on without a caller.
            super().carry_on_alone()

    def time_to_unwind(self, most: float = 0.5) -> float:
        return super().time_to_unwind(most)

    def cut_off(self, patience: float) -> None:
        if self.running:
            self.interrupt(patience=patience)

    def stop_reconciling(self) -> None:
        if self._reconciliation is not None:
            self._reconciliation.stop()

    def give_up(self) -> None:
        if self.running:
            self.abandon()
        if self._reconciliation is not None and self.stages.state in _RECONCILING:
            self._reconciliation.stop(at_once=True)
            self._conclude_with(UNKNOWN)
        self.skip()
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.give_back()
        self.stages.take("close")
        if not self.machine.started:
            for task in list(self.nested or ()):
                task.orphan()
        if self.left:
            self.mark_undelivered()
        self.arguments = self.context = self._payload = None
        self.question = self.question and evolve(self.question, content=None)
        self._outputs = ()
        if not self.running:  # A late answer needs to know how far the reconciliation went.
            self._reconciliation = None
        super().close()
        if self.progress is not None:
            self.progress.set()
