import subprocess
import sys
import threading

import anyio
import httpx
import openai
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from agentfsm.integrations.otel import Telemetry
from examples.loopback import Call, Payments, ScriptedModel
from tests.runtime.kit import Flag, echo, eventually, hang, running, stopped, think, together

SECRET = "hunter2"


class Collector:
    """The real SDK, exporting to memory."""

    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = traces.get_tracer("the user's")
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.telemetry = Telemetry(tracer_provider=traces, meter_provider=meters)

    def run(self, **options):
        run = fsm.Run(**options)
        run.observe(self.telemetry)
        return run

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def __getitem__(self, name):
        [span] = [span for span in self.spans if span.name == name]
        return span

    def parents(self):
        names = {span.context.span_id: span.name for span in self.spans}
        return {span.name: span.parent and names[span.parent.span_id] for span in self.spans}

    def counts(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        points = [
            p for metric in resource.scope_metrics[0].metrics if metric.name == name for p in metric.data.data_points
        ]
        return {tuple(point.attributes.values()): point.value for point in points}


@pytest.fixture
def otel(caplog):
    yield Collector()
    complaints = [record.getMessage() for record in caplog.get_records("call")]
    assert [text for text in complaints if "no model step" not in text] == []


def events(span):
    return [event.name for event in span.events]


def test_a_run_and_its_steps_follow_the_genai_conventions(otel):
    with ScriptedModel([Call("refund", id="call_1")]) as model, Payments() as payments:
        client = openai.OpenAI(
            base_url=model.openai_url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        )

        @fsm.write
        def refund():
            key = {"Idempotency-Key": fsm.current_step().idempotency_key}
            httpx.post(f"{payments.url}/refunds", json={"order_id": "1", "cents": 1}, headers=key, trust_env=False)

        def support():
            reply = fsm.model(client.chat.completions.create)(
                model="scripted", messages=[{"role": "user", "content": "Hi"}]
            )
            Tools([refund]).run_sync(reply, [])
            return reply.usage

        run = otel.run(id="job", conversation=f"chat {payments.url}")
        usage = run.execute_sync(support)

    tokens = {"gen_ai.usage.input_tokens": usage.prompt_tokens, "gen_ai.usage.output_tokens": usage.completion_tokens}
    assert run.outcome.state == "completed"
    assert otel["invoke_agent support"].attributes == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "support",
        "gen_ai.conversation.id": run.conversation,
        "agentfsm.run_id": "job",
        "agentfsm.state": "completed",
        "agentfsm.stop_reason": "finish",
        "agentfsm.turns": 1,
        **tokens,
    }
    assert otel["chat scripted"].kind is SpanKind.CLIENT
    assert otel["chat scripted"].attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "scripted",
        "agentfsm.step_id": "job:1",
        "agentfsm.kind": "model",
        "agentfsm.state": "succeeded",
        **tokens,
    }
    assert otel["execute_tool refund"].attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "refund",
        "gen_ai.tool.call.id": "call_1",
        "agentfsm.step_id": "job:2",
        "agentfsm.kind": "write",
        "agentfsm.state": "succeeded",
        "agentfsm.effect_status": "confirmed",
        "agentfsm.idempotency_key": payments.keys[0],
        "agentfsm.replayed": False,
    }
    assert {span.status.status_code for span in otel.spans} == {StatusCode.UNSET}
    assert otel["chat scripted"].end_time <= otel["execute_tool refund"].start_time


async def test_every_transition_is_an_event_on_its_own_span(otel):
    async def agent():
        await think()
        fsm.current_run().fire("go")
        await echo()

    phases = fsm.Definition(name="flow", states=["a", "b"], initial="a", final=["b"], rows=[fsm.Row("go", "a", "b")])
    run = otel.run(phases=phases)
    await run.execute(agent)

    rows = [(r.step_id, r.trigger, r.machine, r.source, r.dest) async for r in run.events()]
    told = [
        (s.attributes.get("agentfsm.step_id"), e.name, *e.attributes.values()) for s in otel.spans for e in s.events
    ]
    assert sorted(told, key=str) == sorted(rows, key=str)
    assert (None, "go", "phase", "a", "b") in told


async def test_spans_nest_with_the_users_own_across_tasks_threads_and_child_runs(otel):
    @fsm.read
    def threaded():
        otel.tracer.start_span("in a thread").end()

    async def helper():
        await think()

    @fsm.read
    async def delegate():
        await fsm.Run().execute(helper)

    async def agent():
        with otel.tracer.start_as_current_span("planning") as planning:
            await together(echo, delegate)
            threaded()
            assert trace.get_current_span() is planning
        otel.tracer.start_span("afterwards").end()

    with otel.tracer.start_as_current_span("request") as request:
        await otel.run().execute(agent)
        assert trace.get_current_span() is request

    assert otel.parents() == {
        "request": None,
        "invoke_agent agent": "request",
        "planning": "invoke_agent agent",
        "afterwards": "invoke_agent agent",
        "execute_tool echo": "planning",
        "execute_tool threaded": "planning",
        "in a thread": "execute_tool threaded",
        "execute_tool delegate": "planning",
        "invoke_agent helper": "execute_tool delegate",
        "chat think": "invoke_agent helper",
    }
    assert len(otel.spans) == 10


async def test_a_streams_span_lasts_until_its_end_and_is_not_the_consumers(otel):
    @fsm.model
    async def talk():
        yield "a"
        otel.tracer.start_span("producing").end()
        yield "b"

    async def agent():
        async for piece in talk():
            if piece == "a":
                otel.tracer.start_span("consuming").end()

    await otel.run().execute(agent)
    assert (otel.parents()["producing"], otel.parents()["consuming"]) == ("chat talk", "invoke_agent agent")
    assert otel["chat talk"].end_time >= otel["producing"].end_time


async def test_a_cancel_ends_every_span_in_the_runs_trace_and_is_no_error(otel):
    run, started = otel.run(), Flag()

    @fsm.write(approve=True)
    async def refund(): ...

    async def agent():
        await together(lambda: hang(started), refund)

    async with running(run, agent):
        await started.wait()
        await eventually(lambda: run.waiting)
        with otel.tracer.start_as_current_span("the stop button"):
            run.cancel()

    assert otel.parents() == {
        "the stop button": None,
        "invoke_agent agent": None,
        "execute_tool hang": "invoke_agent agent",
        "execute_tool refund": "invoke_agent agent",
    }
    assert events(otel["execute_tool hang"]) == ["start", "cancel"]
    assert otel["execute_tool refund"].attributes["agentfsm.effect_status"] == "not_started"
    assert "gen_ai.tool.call.id" not in otel["execute_tool hang"].attributes
    assert {span.status.status_code for span in otel.spans} == {StatusCode.UNSET}
    assert otel.counts("agentfsm.runs.ended") == {("agent", "cancelled", "cancel"): 1}


async def test_errors_are_named_by_type_and_no_payload_is_exported(otel):
    @fsm.write(subject=lambda text: text)
    async def send(text):
        return text

    @fsm.read
    async def broken(text):
        raise KeyError(text)

    async def agent(text):
        await think(text)
        await send(text)
        await fsm.current_run().checkpoint(text)
        with pytest.raises(fsm.StepTimedOut):
            await fsm.read(anyio.sleep_forever, name="slow", timeout=0.01)()
        await broken(text)

    with pytest.raises(KeyError):
        await otel.run().execute(agent, SECRET)

    errors = {s.name: s.attributes["error.type"] for s in otel.spans if s.status.status_code is StatusCode.ERROR}
    assert errors == {
        "execute_tool slow": "timed_out",
        "execute_tool broken": "KeyError",
        "invoke_agent agent": "KeyError",
    }
    assert "gen_ai.usage.input_tokens" not in otel["chat think"].attributes  # It is unknown, not zero.
    assert SECRET not in "".join(span.to_json() for span in otel.spans) + otel.reader.get_metrics_data().to_json()


async def test_uncertain_writes_are_counted_once_and_apart_from_those_that_a_lookup_settles(otel):
    async def lose_reply():
        raise ConnectionError

    async def cannot_tell(effect):
        otel.tracer.start_span("lookup").end()

    found = fsm.write(lose_reply, name="found", reconcile=lambda effect: fsm.Applied())
    lost = fsm.write(lose_reply, name="lost", reconcile=cannot_tell)

    async def agent():
        await found()
        await fsm.Run().execute(lost)

    [effect] = (await stopped(otel.run(), agent, by=fsm.EffectUncertain)).uncertain
    fsm.resolve(effect.idempotency_key, fsm.NotApplied())

    assert otel.counts("agentfsm.effects.uncertain") == {("lost",): 1}
    assert otel.counts("agentfsm.effects.reconciled") == {("found", "confirmed"): 1}
    assert events(otel["execute_tool found"]) == ["start", "fail", "confirm"]
    assert otel["execute_tool found"].status.is_ok
    assert otel["execute_tool lost"].attributes["error.type"] == "effect_uncertain"
    assert otel["execute_tool lost"].end_time >= otel["lookup"].end_time


def test_a_write_that_outlives_its_run_has_one_span_that_ends_with_the_run(otel):
    run, release = otel.run(grace=0.1, thread="own"), threading.Event()

    @fsm.write
    def stuck():
        run.cancel()
        release.wait()

    with pytest.raises(fsm.EffectUncertain):
        run.execute_sync(stuck)
    release.set()
    anyio.run(eventually, lambda: not run.outcome.uncertain)

    assert [span.name for span in otel.spans] == ["execute_tool stuck", "invoke_agent stuck"]
    assert otel.counts("agentfsm.effects.reconciled") == {("stuck", "confirmed"): 1}


def test_the_runtime_does_not_import_it_and_one_line_turns_it_on():
    script = """
import sys
import agentfsm as fsm
fsm.Run().execute_sync(int)
assert "opentelemetry" not in sys.modules

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from agentfsm.integrations.otel import Telemetry

fsm.observe(Telemetry())
trace.set_tracer_provider(TracerProvider())
to_stdout = export.ConsoleSpanExporter(formatter=lambda span: span.name)
trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(to_stdout))
fsm.Run().execute_sync(str)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("invoke_agent str", "")
