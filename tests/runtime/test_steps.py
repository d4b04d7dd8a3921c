"""The decorators, time limits, retries, phases, and what a run tells."""

import asyncio
import functools
import inspect
import json
import logging
import math
import subprocess
import sys
from datetime import timedelta

import anyio
import pytest

import agentfsm as fsm
from agentfsm.extension import RunControl, active_step
from agentfsm.machine.codec import to_data
from agentfsm.runtime.base.journal import BUFFER
from tests.runtime.kit import Flag, echo, hang, hold, running, statuses, stopped, think, together, until

KINDS = [fsm.model, fsm.read, fsm.write]


async def a_coroutine(x: int, *, y: str = "y") -> int:
    """Its docstring."""
    return x


def a_function(x: int) -> int:
    return x


def a_generator(x: int):
    yield x


async def an_async_generator(x: int):
    yield x


@pytest.mark.parametrize("decorate", KINDS)
@pytest.mark.parametrize("function", [a_coroutine, a_function, a_generator, an_async_generator])
def test_a_decorator_keeps_what_a_framework_reads(decorate, function):
    def traits(f):
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        return f.__name__, f.__doc__, f.__annotations__, inspect.signature(f), [test(f) for test in kinds]

    assert traits(decorate(function)) == traits(decorate(timeout=1)(function)) == traits(function)


@pytest.mark.parametrize("decorate", KINDS)
async def test_every_kind_of_callable_is_one_step(decorate):
    class Service:
        @decorate
        async def method(self, x):
            return x

        async def __call__(self, x):
            return x

    async def agent():
        return [
            await Service().method(1),
            await decorate(Service())(2),
            await decorate(functools.partial(a_coroutine, y="z"))(3),
            await decorate(lambda x: a_coroutine(x))(4),
            decorate(a_function)(5),
            *decorate(a_generator)(6),
            *[x async for x in decorate(an_async_generator)(7)],
        ]

    run = fsm.Run()
    assert await run.execute(agent) == [1, 2, 3, 4, 5, 6, 7]
    assert [step.status for step in run.outcome.steps] == ["succeeded"] * 7


async def test_a_returned_awaitable_is_part_of_its_step():
    slow = fsm.read(lambda: anyio.sleep_forever(), timeout=0.3)

    async def agent():
        for _ in range(2):
            with pytest.raises(fsm.StepTimedOut):
                await slow()

    run = fsm.Run()
    await run.execute(agent)
    assert [step.status for step in run.outcome.steps] == ["timed_out"] * 2


@pytest.mark.parametrize("agent", [think, lambda: think(), lambda: asyncio.run(think())])
def test_execute_sync_runs_async_code(agent):
    run, cleaned = fsm.Run(), []

    async def cleanup():
        cleaned.append(await a_coroutine(1))

    run.on_dispose(cleanup)
    assert (run.execute_sync(agent), run.outcome.turns, cleaned) == ("thought", 1, [1])


async def test_outside_a_run_the_error_shows_the_mend():
    for call in (fsm.write(a_function), lambda _: fsm.current_run(), lambda _: fsm.current_step()):
        with pytest.raises(fsm.NoActiveRun, match=r"Run\(\).execute"):
            call(1)
    with pytest.raises(fsm.NoActiveRun, match="outside a step"):
        await fsm.Run().execute(fsm.current_step)


async def test_a_step_that_times_out_is_an_ordinary_error():
    async def agent():
        with pytest.raises(fsm.StepTimedOut, match="slow timed out") as caught:
            await fsm.read(anyio.sleep_forever, name="slow", timeout=timedelta(milliseconds=20))()
        return caught.value.limit, await think()

    run = fsm.Run()
    assert await run.execute(agent) == ("timeout", "thought")
    assert statuses(run.outcome) == [("slow", "timed_out"), ("think", "succeeded")]


async def test_time_limits_nest():
    def remaining():
        return fsm.current_step().remaining

    def agent():
        outer = fsm.read(fsm.read(remaining, timeout=50), timeout=10)
        return fsm.read(remaining, timeout=20)(), fsm.read(remaining, timeout=500)(), outer()

    own, runs, outers = await fsm.Run(deadline=100).execute(agent)
    assert (15 < own <= 20, 95 < runs <= 100, 5 < outers <= 10) == (True, True, True)
    assert await fsm.Run(deadline=None).execute(fsm.read(remaining)) == math.inf


@pytest.mark.parametrize("decorate", KINDS)
async def test_a_step_that_needs_more_than_is_left_never_starts(decorate):
    called = []

    def agent():
        with pytest.raises(fsm.StepTimedOut, match="needs 60 s"):
            decorate(called.append, needs=60)(1)

    run = fsm.Run(deadline=30)
    await run.execute(agent)
    assert (statuses(run.outcome), called) == ([("append", "skipped")], [])


@pytest.mark.parametrize(("failures", "result"), [(2, "found"), (3, "gave up")])
async def test_a_read_is_retried_a_bounded_number_of_times(failures, result):
    calls = []

    @fsm.read(retries=2)
    async def flaky():
        calls.append(1)
        if len(calls) <= failures:
            raise ConnectionError
        return "found"

    async def agent():
        try:
            return await flaky()
        except ConnectionError:
            return "gave up"

    assert (await fsm.Run().execute(agent), len(calls)) == (result, 3)


@pytest.mark.parametrize("stop", ["stop", "cancel"])
async def test_no_retry_starts_after_a_stop(stop):
    run, calls = fsm.Run(), []

    @fsm.read(retries=5)
    async def flaky():
        calls.append(1)
        getattr(run, stop)()
        raise ConnectionError

    async with running(run, flaky):
        pass
    assert (calls, run.outcome.stop_reason) == ([1], stop)


async def test_a_read_that_began_a_write_is_not_retried():
    landed = []

    @fsm.read(retries=3)
    def careless():
        fsm.write(landed.append)(1)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await fsm.Run().execute(careless)
    assert landed == [1]


async def test_a_read_that_timed_out_can_start_nothing_more(release):
    landed, refused = [], Flag()

    @fsm.read(timeout=0.02)
    def zombie():
        release.block()
        try:
            fsm.write(landed.append)(1)
        except fsm.Refused:
            refused.set()

    def agent():
        with pytest.raises(fsm.StepTimedOut):
            zombie()
        release.set()
        refused.block()

    await fsm.Run().execute(agent)
    assert landed == []


async def test_a_read_inside_a_write_is_part_of_it_even_after_a_stop():
    run = fsm.Run()

    @fsm.write
    async def transfer():
        run.cancel()
        return await echo("balance")

    outcome = await stopped(run, transfer, by=fsm.RunCancelled)
    assert (statuses(outcome), outcome.steps[0].result) == ([("transfer", "succeeded")], "balance")


async def test_the_state_follows_overlapping_steps():
    run = fsm.Run()
    model_started, model_release, tool_started, tool_release = Flag(), Flag(), Flag(), Flag()

    async def tool():
        await model_started.wait()
        await hold(tool_started, tool_release)
        assert run.state == "calling_model"
        model_release.set()

    async with running(
        run, together, lambda: fsm.model(hold.__wrapped__)(model_started, model_release), tool
    ) as ending:
        await tool_started.wait()
        assert run.state == "running_tools"
        tool_release.set()
    assert (ending.error, run.state) == (None, "completed")


async def test_a_read_whose_caller_leaves_is_interrupted():
    async def agent():
        with anyio.move_on_after(0.05):
            await hang()
        return await think()

    run = fsm.Run()
    await run.execute(agent)
    assert statuses(run.outcome) == [("hang", "cancelled"), ("think", "succeeded")]


@pytest.mark.parametrize(
    "make",
    [
        lambda value: fsm.Run(deadline=value),
        lambda value: fsm.Run(grace=value),
        lambda value: fsm.Run(max_turns=value),
        lambda value: fsm.Budget(tokens=value),
        lambda value: fsm.Budget(cost=value),
        lambda value: fsm.read(a_function, timeout=value),
        lambda value: fsm.read(a_function, retries=value),
    ],
)
@pytest.mark.parametrize("value", [-1, math.nan, "30", True])
def test_a_nonsense_limit_is_refused(make, value):
    with pytest.raises((TypeError, ValueError), match="must be"):
        make(value)


async def test_other_mistakes_name_their_mend():
    with pytest.raises(TypeError, match="no option 'retries'"):
        fsm.write(a_function, retries=1)
    with pytest.raises(TypeError, match="Put @staticmethod above"):
        fsm.read(staticmethod(a_function))
    with pytest.raises(TypeError, match="open_store"):
        fsm.Run(store="runs.db")
    run, coroutine = fsm.Run(), a_coroutine(1)
    with pytest.raises(TypeError, match=r"execute\(agent, x\)"):
        await run.execute(coroutine)
    coroutine.close()
    await run.execute(think)
    with pytest.raises(RuntimeError, match="already been executed"):
        await run.execute(think)
    assert run.state == "completed"


PHASES = fsm.Definition(
    states=["triage", "refunding"],
    initial="triage",
    final=["refunding"],
    rows=[fsm.Row("approve", "triage", "refunding", guards="small")],
    guards={"small": lambda facts: facts.cents < 100},
    tools={"triage": ["echo"], "refunding": "*"},
)


async def test_a_phase_allows_only_its_tools():
    run, landed = fsm.Run(phases=PHASES), []
    refund = fsm.write(landed.append, name="refund")

    async def agent():
        await echo(await think())
        with pytest.raises(fsm.ToolNotAllowed, match="'triage' allows echo"):
            refund(1)
        with pytest.raises(fsm.ToolNotAllowed):
            await fsm.Run().execute(refund, 1)
        with pytest.raises(fsm.TransitionRefused, match="small"):
            run.fire("approve", cents=500)
        assert run.fire("approve", cents=5) == "refunding"
        refund(2)

    await run.execute(agent)
    assert (landed, run.outcome.phase) == ([2], "refunding")
    assert [r.dest async for r in run.events() if r.machine == "phase"] == ["refunding"]


def test_a_phase_does_not_move_after_a_stop():
    run = fsm.Run(phases=PHASES)
    run.stop()
    with pytest.raises(fsm.TransitionRefused, match="draining"):
        run.fire("approve", cents=5)
    assert run.phase == "triage"


async def test_a_late_subscriber_gets_what_it_missed_from_a_bounded_buffer():
    async def agent(turns):
        for _ in range(turns):
            await think()

    short, long = fsm.Run(), fsm.Run(max_turns=None)
    await short.execute(agent, 1)
    await long.execute(agent, BUFFER)
    triggers = [record.trigger async for record in short.events()]
    assert triggers == ["start_model", "start", "succeed", "step_ended", "finish", "settle"]
    records = [record async for record in long.events()]
    assert BUFFER <= len(records) <= 2 * BUFFER
    assert records[-1].dest == "completed"


async def test_a_stuck_subscriber_and_a_failing_observer_do_not_delay_a_stop():
    class Broken(fsm.Observer):
        def recorded(self, record, step):
            raise ValueError

    run, started = fsm.Run(), Flag()
    run.observe(Broken())
    events = run.events()
    async with running(run, hang, started):
        await anext(events)
        await started.wait()
        run.cancel()
    assert [record.dest async for record in events][-1] == (await run.wait()).state == "cancelled"


async def test_logs_and_json_have_fields_and_no_payloads(caplog):
    @fsm.write(reconcile=lambda effect: int("SECRET"))
    async def send(text):
        raise ValueError(text)

    async def agent():
        await send(await think("SECRET"))

    run = fsm.Run()
    run.on_dispose(lambda: int("SECRET"))
    with caplog.at_level(logging.DEBUG, "agentfsm"):
        outcome = await stopped(run, agent, by=fsm.EffectUncertain)
    fields = {(r.run_id, r.tool_name, r.stop_reason, r.effect_status) for r in caplog.records if r.name == "agentfsm"}
    assert {(run.id, "send", None, "uncertain"), (run.id, None, "escalate", None)} <= fields
    as_json = json.dumps([to_data(outcome), *[to_data(record) async for record in run.events()]])
    assert "SECRET" not in f"{[vars(record) for record in caplog.records]} {as_json} {outcome} {outcome!r}"


@pytest.mark.parametrize(("agent", "warned"), [(echo, True), (think, False)])
async def test_tools_without_a_model_step_are_warned_of(caplog, agent, warned):
    await fsm.Run().execute(agent)
    assert ("max_turns counted nothing" in caplog.text) is warned


def test_mypy_sees_the_users_types(tmp_path, pytestconfig):
    (tmp_path / "user.py").write_text(
        "from typing import assert_type\nimport agentfsm as fsm\n"
        "@fsm.read\nasync def a(x: int) -> str: return ''\n"
        "@fsm.write(timeout=1)\ndef b(x: str) -> int: return 1\n"
        "async def main() -> None:\n"
        "    assert_type(await a(1), str)\n"
        "    assert_type(await fsm.Run().execute(a, 1), str)\n"
        "    assert_type(await fsm.Run().execute(b, ''), int)\n"
        "    assert_type(fsm.Run().execute_sync(a, 1), str)\n"
        "    b(1)  # type: ignore[arg-type]\n"
        "    fsm.write(retries=1)  # type: ignore[call-overload]\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", tmp_path / "user.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.returncode == 0, done.stdout


def test_the_import_loads_no_extra_and_a_hung_thread_does_not_keep_the_process():
    program = (
        "import sys, threading, agentfsm as fsm\n"
        "print(*sys.modules)\n"
        "try: fsm.Run(deadline=0.1, grace=0.1).execute_sync(fsm.read(threading.Event().wait))\n"
        "except fsm.RunTimedOut: pass\n"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split())
    assert "agentfsm.runtime.api.run" in loaded
    assert not loaded & {"agentfsm.cli", "agentfsm.diagram", "agentfsm.testing", "cattrs", "typer", "sqlite3", "trio"}


async def test_a_steps_end_is_logged_as_news_and_its_record_has_its_time(caplog):
    caplog.set_level(logging.DEBUG, "agentfsm")
    await (run := fsm.Run()).execute(fsm.read(anyio.sleep), 0.01)
    levels = {line.record.dest: line.levelname for line in caplog.records if getattr(line, "tool_name", None)}
    assert levels == {"running": "DEBUG", "succeeded": "INFO"}
    assert 0.005 < run.outcome.steps[0].seconds <= run.outcome.seconds
    assert RunControl(run).agent_name == "sleep"


def test_a_read_whose_write_was_never_admitted_is_retried():
    @fsm.read(retries=1)
    def careless():
        fsm.write(print, needs=3600)()

    with pytest.raises(fsm.StepTimedOut):
        (run := fsm.Run()).execute_sync(careless)
    assert [step.name for step in run.outcome.steps].count("careless") == 2


async def test_a_step_that_never_started_took_no_time():
    outcome = await stopped(fsm.Run(max_turns=0), think)
    assert [(step.status, step.seconds) for step in outcome.steps] == [("skipped", 0.0)]


async def test_a_call_that_is_never_awaited_ends_at_its_timeout():
    async def agent():
        await echo()
        pending = fsm.read(lambda: a_coroutine(1), name="lazy", timeout=0.05)()
        await until(fsm.current_run(), lambda record: record.dest == "timed_out")
        with pytest.raises(fsm.StepTimedOut):
            await pending

    await (run := fsm.Run(deadline=10)).execute(agent)
    assert statuses(run.outcome)[-1] == ("lazy", "timed_out")


async def test_a_checkpoint_after_the_end_is_refused():
    await (run := fsm.Run()).execute(think)
    with pytest.raises(fsm.Refused):
        await run.checkpoint([])


async def test_only_a_steps_code_has_an_active_step():
    async def where():
        return active_step()

    async def agent():
        return await where(), (await fsm.read(where)()).name

    assert await fsm.Run().execute(agent) == (None, "where")
