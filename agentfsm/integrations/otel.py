"""Spans and counters for OpenTelemetry, under its GenAI conventions. They hold no payloads and no exception text."""

from __future__ import annotations

from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from agentfsm.machine.records import Record, Usage
from agentfsm.machine.step import OPEN_STATUSES, StepKind
from agentfsm.runtime.journal import Observer
from agentfsm.runtime.run import Run
from agentfsm.runtime.step import Step

__all__ = ["Telemetry"]

_ERRORS = ("failed", "timed_out", "effect_uncertain")
"""A cancel, or a limit on turns or spending, is the caller's own doing."""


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
            "agentfsm.effects.uncertain", "{effect}", "Writes that a run has left for a reviewer."
        )
        self._reconciled = meter.create_counter(
            "agentfsm.effects.reconciled", "{effect}", "Writes that gave no answer, and that their run then settled."
        )

    def run_started(self, run: Run) -> None:
        run.observe(_Trace(self._tracer, run))

    def recorded(self, record: Record, step: Step | None) -> None:
        if step is not None and record.source == "effect_uncertain":
            self._reconciled.add(
                1, {"gen_ai.tool.name": step.name, "agentfsm.effect_status": str(record.effect_status)}
            )

    def run_ended(self, run: Run) -> None:
        outcome = run._execution.outcome()
        ending = {"agentfsm.state": str(outcome.state), "agentfsm.stop_reason": outcome.stop_reason}
        self._ended.add(1, {"gen_ai.agent.name": _agent_name(run), **ending})
        if run._execution.parent is None:  # A child's are in its root's outcome too.
            for effect in outcome.uncertain:
                self._uncertain.add(1, {"gen_ai.tool.name": effect.tool_name})


class _Trace(Observer):
    """The spans of one run. Each is made current in a context that ends with its code, so none is ever detached."""

    def __init__(self, tracer: Tracer, run: Run) -> None:
        self._tracer = tracer
        self._run = run
        self._steps: dict[Any, Span] = {}
        name = _agent_name(run)
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        attributes |= _known({"gen_ai.conversation.id": run.conversation, "agentfsm.run.id": run.id})
        self._span = tracer.start_span(f"invoke_agent {name}", attributes=attributes)
        context.attach(trace.set_span_in_context(self._span))

    def recorded(self, record: Record, step: Step | None) -> None:
        if record.run_id != self._run.id or self._run._execution.ended.done:  # A child's row, or a late result.
            return
        span = self._span if step is None else self._steps.get(step) or self._open(step, record)
        row = {"agentfsm.machine": record.machine, "agentfsm.source": record.source, "agentfsm.dest": record.dest}
        span.add_event(record.trigger, row)
        if record.trigger == "start" and step is not None:
            context.attach(trace.set_span_in_context(span))
        elif step is not None and record.dest not in OPEN_STATUSES and record.dest != "effect_uncertain":
            self._steps[step] = span

    def _open(self, step: Step, record: Record) -> Span:
        raise NotImplementedError
