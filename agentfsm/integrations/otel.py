"""Spans and counters for OpenTelemetry, under its GenAI conventions. They hold no payloads and no exception text."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from agentfsm import Observer, Outcome, Record, Run, StepRecord, Usage
from agentfsm.extension import OPEN_STATUSES, RunControl, StepKind, StepView

__all__ = ["Telemetry"]

_ERRORS = ("failed", "timed_out", "effect_uncertain")
"""A cancel, or a limit on turns or spending, is the caller's own doing."""

_PROVIDERS = {"openai.": "openai", "anthropic.": "anthropic", "google.genai.": "gcp.gen_ai"}
"""The conventions' name for each SDK. It names the API that is spoken, whoever serves it."""


class Telemetry(Observer):
    """Install it once, as `fsm.observe(Telemetry())`. Without providers, it uses the global ones."""

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("agentfsm", tracer_provider=tracer_provider)
        meter = metrics.get_meter("agentfsm", meter_provider=meter_provider)
        self._ended = meter.create_counter("agentfsm.runs.ended", "{run}", "Attempts at runs, by how they ended.")
        self._uncertain = meter.create_counter(
            "agentfsm.effects.uncertain", "{effect}", "Writes that an attempt has left for a reviewer."
        )
        self._reconciled = meter.create_counter(
            "agentfsm.effects.reconciled", "{effect}", "Writes that gave no answer, and that their run then settled."
        )

    def run_started(self, run: Run) -> None:
        run.observe(_Trace(self._tracer, run))

    def recorded(self, record: Record, step: StepView | None) -> None:
        if step is not None and record.source == "effect_uncertain":
            verdict = {"gen_ai.tool.name": step.name, "agentfsm.effect_status": str(record.effect_status)}
            self._reconciled.add(1, verdict)

    def run_ended(self, run: Run) -> None:
        outcome = run.outcome
        assert outcome is not None
        self._ended.add(1, {"gen_ai.agent.name": _agent_name(run), **_ending(outcome)})
        if RunControl(run).parent is None:  # A child's are in its root's outcome too.
            for effect in outcome.uncertain:
                self._uncertain.add(1, {"gen_ai.tool.name": effect.tool_name})


class _Trace(Observer):
    """The spans of one run. The run's own is made current in a context that ends with the agent."""

    def __init__(self, tracer: Tracer, run: Run) -> None:
        self._tracer = tracer
        self._run = run
        self._spans: dict[StepView, Span] = {}
        self._providers: dict[StepView, str] = {}
        self._closing: dict[StepView, int] = {}
        """When each took its last row. A step closes, and counts its usage, only after that."""
        name = _agent_name(run)
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": run.conversation,
            "agentfsm.run_id": run.id,
        }
        self._span = tracer.start_span(f"invoke_agent {name}", attributes=_known(attributes))
        self._context = trace.set_span_in_context(self._span)
        context.attach(self._context)

    def recorded(self, record: Record, step: StepView | None) -> None:
        if record.run_id != self._run.id or self._run.outcome is not None:  # A child's row, or a late result.
            return
        self._end_steps([each for each in self._closing if each.closed])
        row = {"agentfsm.machine": record.machine, "agentfsm.source": record.source, "agentfsm.dest": record.dest}
        if step is None:
            self._span.add_event(record.trigger, row)
            return
        if step.closed:
            return
        # Any other row may be taken by a stranger, such as the thread that cancels.
        starts = record.trigger == "start"
        span = self._spans.get(step) or self._start_step(step, None if starts else self._context)
        span.add_event(record.trigger, row)
        if record.dest not in OPEN_STATUSES:
            self._closing[step] = time.time_ns()

    def around(self, step: StepView) -> AbstractContextManager[object]:
        if (span := self._spans.get(step)) is None:  # A child run's step.
            return nullcontext()
        return _Current(span)

    def wrap(self, step: StepView, function: Callable[..., Any]) -> Callable[..., Any]:
        if step.kind is StepKind.MODEL and step.run is self._run and (provider := _provider(function)):
            self._providers[step] = provider
        return function

    def _start_step(self, step: StepView, parent: context.Context | None) -> Span:
        attributes: dict[str, Any] = {"agentfsm.step_id": step.id, "agentfsm.kind": str(step.kind)}
        if step.kind is StepKind.MODEL:
            texts = {name: value for name, value in step.named_arguments.items() if isinstance(value, str)}
            name, kind = f"chat {texts.get('model') or step.name}", SpanKind.CLIENT
            attributes |= {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": texts.get("provider"),
                "gen_ai.request.model": texts.get("model"),
            }
        else:
            name, kind = f"execute_tool {step.name}", SpanKind.INTERNAL
            attributes |= {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": step.name,
                "gen_ai.tool.call.id": step.tool_call_id,
            }
        span = self._spans[step] = self._tracer.start_span(name, parent, kind, _known(attributes))
        return span

    def _end_steps(self, steps: list[StepView]) -> None:
        for step in steps:
            record, last_row_at = step.record(), self._closing.pop(step, None)
            # An uncertain write stays open after its last row, for as long as it is looked up.
            ended_at = None if record.status == "effect_uncertain" else last_row_at
            facts = {"gen_ai.provider.name": self._providers.pop(step, None), **_results(record)}
            _end(self._spans.pop(step), record.status, record.error, facts, ended_at)

    def run_ended(self, run: Run) -> None:
        if run is self._run and (outcome := run.outcome) is not None:
            self._end_steps(list(self._spans))
            attributes = {**_ending(outcome), "agentfsm.turns": outcome.turns, **_tokens(outcome.usage)}
            _end(self._span, outcome.state, outcome.error, attributes)


class _Current:
    """Makes a span current, and records nothing of an exception."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, *_: object) -> None:
        context.detach(self._token)


def _end(span: Span, state: str, error: BaseException | None, facts: dict[str, Any], at: int | None = None) -> None:
    span.set_attributes(_known(facts))
    if state in _ERRORS:
        span.set_status(StatusCode.ERROR)
        span.set_attribute("error.type", type(error).__qualname__ if error and state == "failed" else str(state))
    span.end(at)


def _provider(function: Callable[..., Any]) -> str | None:
    module = (function.func if isinstance(function, partial) else function).__module__ or ""
    return next((name for package, name in _PROVIDERS.items() if module.startswith(package)), None)


def _results(step: StepRecord) -> dict[str, Any]:
    facts = {"agentfsm.state": str(step.status), **_tokens(step.usage or Usage())}
    if step.kind is StepKind.WRITE:
        facts["agentfsm.effect_status"] = str(step.effect_status)
        facts["agentfsm.idempotency_key"] = step.idempotency_key
        facts["agentfsm.replayed"] = step.replayed
    return facts


def _ending(outcome: Outcome) -> dict[str, str]:
    return {"agentfsm.state": str(outcome.state), "agentfsm.stop_reason": outcome.stop_reason}


def _tokens(usage: Usage) -> dict[str, Any]:
    return {"gen_ai.usage.input_tokens": usage.input_tokens, "gen_ai.usage.output_tokens": usage.output_tokens}


def _agent_name(run: Run) -> str:
    return RunControl(run).agent_name


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
