"""The ledger, with effects counted at a payment service."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial

import anyio
import httpx
import pydantic
import pytest

import agentfsm as fsm
from agentfsm.extension import ToolCall, digest
from agentfsm.runtime.base.task import STRAGGLERS, current_task
from agentfsm.store.memory import MemoryStore
from agentfsm.store.pruning import prune
from examples.loopback import Payments
from tests.runtime.kit import (
    SLACK,
    Flag,
    Stopwatch,
    echo,
    eventually,
    running,
    statuses,
    stopped,
    think,
    together,
    until,
)


class Bank:
    """Tools on the payment service."""

    def __init__(self, payments):
        self.payments = payments
        self._options = {"base_url": payments.url, "verify": False, "timeout": None}

    def _request(self, order_id, cents):
        headers = {"Idempotency-Key": fsm.current_step().idempotency_key}
        return {"url": "/refunds", "json": {"order_id": order_id, "cents": cents}, "headers": headers}

    async def refund(self, order_id, cents=100):
        async with httpx.AsyncClient(**self._options) as client:
            return (await client.post(**self._request(order_id, cents))).raise_for_status().json()

    def refund_sync(self, order_id, cents=100):
        with httpx.Client(**self._options) as client:
            return client.post(**self._request(order_id, cents)).raise_for_status().json()

    def lookup_sync(self, effect):
        with httpx.Client(**self._options) as client:
            reply = client.get("/refunds", params={"key": effect.idempotency_key})
        return fsm.NotApplied() if reply.status_code == 404 else fsm.Applied(reply.raise_for_status().json())

    async def lookup(self, effect):
        return await anyio.to_thread.run_sync(self.lookup_sync, effect, abandon_on_cancel=True)

    async def void(self, effect):
        async with httpx.AsyncClient(**self._options) as client:
            (await client.post("/voids", json={"key": effect.idempotency_key})).raise_for_status()

    def tool(self, **options):
        return fsm.write(self.refund, subject=lambda order_id: order_id, **options)


@pytest.fixture
def payments():
    with Payments() as service:
        yield service


@pytest.fixture
def bank(payments):
    return Bank(payments)


@pytest.fixture
def chat(store):
    """Makes the runs of one conversation."""
    return partial(fsm.Run, store=store, conversation="chat", deadline=60)


async def result_or_told(call, *, told):
    if not told:
        return await call()
    with pytest.raises(fsm.AlreadyApplied) as caught:
        await call()
    return caught.value.result


async def test_a_deliberate_repeat_is_a_new_write(bank, payments, chat):
    refund = bank.tool()

    async def twice():
        await refund("42")
        await refund("42")

    await chat().execute(twice)
    await chat().execute(refund, "42")
    assert len(payments.refunds) == len(set(payments.keys)) == 3


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request", "error_after_landing", "hang_after_landing"])
async def test_without_an_answer_the_agent_gets_no_error_to_retry_on(bank, payments, chat, fault):
    refund = bank.tool(timeout=1 if fault.startswith("hang") else None)
    payments.fail_next(fault)

    async def persistent():
        while True:
            try:
                return await refund("42")
            except Exception:
                await think()

    first = await stopped(chat(), persistent, by=fsm.EffectUncertain)
    second = await stopped(chat(), refund, "42", 999, by=fsm.EffectUncertain)
    assert (
        [e.idempotency_key for e in first.uncertain] == [e.idempotency_key for e in second.uncertain] == payments.keys
    )
    assert (first.stop_reason, first.uncertain[0].subject, first.uncertain[0].tool_name) == ("escalate", "42", "refund")
    assert [step.effect_status for step in (*first.steps, *second.steps)] == ["uncertain", "not_started"]
    assert (await chat().execute(refund, "43"))["order_id"] == "43"


@pytest.mark.parametrize("lookup", ["lookup", "lookup_sync"])
@pytest.mark.parametrize("caller", ["task", "thread", "loop's thread"])
async def test_a_lookup_finds_the_lost_result(bank, payments, chat, lookup, caller):
    refund = fsm.write(bank.refund if caller == "task" else bank.refund_sync, reconcile=getattr(bank, lookup))
    payments.fail_next("lose_reply")

    async def blocking(order_id):
        return refund(order_id)

    run = chat()
    assert [await run.execute(blocking if caller == "loop's thread" else refund, "42")] == payments.refunds
    assert run.outcome.steps[0].effect_status == "confirmed"


async def test_what_was_not_applied_goes_out_again_under_the_same_key(bank, payments, chat):
    refund = bank.tool(reconcile=bank.lookup)
    payments.fail_next("lose_request")

    async def agent():
        with pytest.raises(fsm.NotApplied):
            await refund("42")
        await refund(cents=100, order_id="42")

    await chat().execute(agent)
    assert (len(payments.refunds), len(payments.keys), len(set(payments.keys))) == (1, 2, 1)


async def test_not_applied_is_not_believed_while_the_call_still_runs(chat, release):
    landed = []

    @fsm.write(timeout=0.05, reconcile=lambda effect: fsm.NotApplied())
    def slow():
        release.block()
        landed.append(1)
        return "receipt"

    run = chat()
    assert (await stopped(run, slow, by=fsm.EffectUncertain)).still_running == ("slow",)
    await stopped(chat(), slow, by=fsm.EffectUncertain)
    release.set()
    await eventually(lambda: not run.outcome.uncertain)
    assert (run.outcome.steps[0].effect_status, run.outcome.steps[0].late) == ("confirmed", True)
    await eventually(lambda: not fsm.uncertain(run._attempt.store))
    assert (await chat().execute(slow), landed) == ("receipt", [1])


async def test_a_late_result_ends_the_lookup(chat, release):
    async def lookup(effect):
        release.set()
        await anyio.sleep_forever()

    @fsm.write(timeout=0.05, reconcile=lookup)
    def slow():
        release.block()
        return "receipt"

    assert await chat(grace=60).execute(slow) == "receipt"


@pytest.mark.parametrize("lookup", [lambda effect: None, lambda effect: True, lambda effect: 1 / 0])
async def test_any_other_answer_means_unknown(bank, payments, lookup):
    payments.fail_next("lose_reply")
    await stopped(fsm.Run(), bank.tool(reconcile=lookup), "42", by=fsm.EffectUncertain)


async def test_a_lookup_that_hangs_means_unknown(bank, payments):
    payments.fail_next("lose_reply")
    refund = bank.tool(reconcile=lambda effect: anyio.sleep_forever())
    assert (await stopped(fsm.Run(grace=0.5), refund, "42", by=fsm.EffectUncertain)).stop_reason == "escalate"


async def test_a_step_asked_for_during_a_lookup_waits_for_the_verdict():
    looking, verdict, order = Flag(), Flag(), []

    async def lookup(effect):
        looking.set()
        await verdict.wait()
        order.append(await echo("verdict"))
        return fsm.Applied()

    @fsm.write(reconcile=lookup)
    async def send():
        raise ConnectionError

    async def other():
        await looking.wait()
        order.append(await echo("other"))

    run = fsm.Run()
    async with running(run, together, send, other):
        await looking.wait()
        await anyio.sleep(0.02)
        assert run.state == "reconciling"
        verdict.set()
    assert (order, statuses(run.outcome)) == (["verdict", "other"], [("send", "succeeded"), ("echo", "succeeded")])


@pytest.mark.parametrize(("lost", "state"), [(2, "completed"), (9, "effect_uncertain")])
async def test_an_idempotent_write_is_sent_again_under_its_key(chat, lost, state):
    with Payments(honour_keys=True) as payments:
        payments.fail_next("lose_reply", times=lost)
        run = chat()
        async with running(run, Bank(payments).tool(idempotent=True), "42"):
            pass
    assert (run.state, len(payments.refunds), len(set(payments.keys))) == (state, 1, 1)
    assert len(payments.keys) == min(lost + 1, 4)


@pytest.mark.parametrize(("lifetime", "cents", "sent"), [(True, 100, 2), (0.01, 100, 1), (True, 5, 1)])
async def test_a_key_is_reused_only_in_its_lifetime_and_with_its_arguments(bank, payments, chat, lifetime, cents, sent):
    payments.fail_next("lose_request")
    await stopped(chat(), bank.tool(), "42")
    await anyio.sleep(0.02)
    run = chat()
    async with running(run, bank.tool(idempotent=lifetime), "42", cents):
        pass
    assert (len(payments.keys), run.state) == (sent, "completed" if sent == 2 else "effect_uncertain")


async def test_a_compensation_voids_the_key_and_frees_the_scope(bank, payments, chat):
    refund = bank.tool(compensate=bank.void)
    payments.fail_next("lose_reply")

    async def agent():
        with pytest.raises(fsm.NotApplied, match="undone"):
            await refund("42")
        await refund("42")

    run = chat()
    await run.execute(agent)
    assert [step.effect_status for step in run.outcome.steps] == ["compensated", "confirmed"]
    assert (len(payments.refunds), len(set(payments.keys))) == (1, 2)


async def test_a_late_result_is_not_believed_once_the_undoing_has_begun(chat, release):
    refunds = set()

    async def void(effect):
        release.set()
        await eventually(lambda: effect.idempotency_key in refunds and not STRAGGLERS & {*sending})
        refunds.discard(effect.idempotency_key)

    @fsm.write(timeout=0.2, compensate=void)
    def refund():
        sending.append(current_task())
        release.block()
        refunds.add(fsm.current_step().idempotency_key)

    run, sending = chat(), []
    with pytest.raises(fsm.NotApplied, match="undone"):
        await run.execute(refund)
    assert (run.outcome.steps[0].effect_status, refunds) == ("compensated", set())


async def test_a_write_that_says_it_applied_nothing_gives_an_ordinary_error(bank, payments, chat):
    payments.fail_next("decline")
    run = chat()
    with pytest.raises(httpx.HTTPStatusError):
        await run.execute(bank.tool(not_applied=httpx.HTTPStatusError), "42")
    assert (run.state, run.outcome.steps[0].effect_status) == ("failed", "not_applied")


async def test_a_write_that_raises_shows_its_error():
    error = NameError("a bug")

    @fsm.write
    async def send():
        raise error

    with pytest.raises(fsm.EffectUncertain, match="it raised NameError") as caught:
        await fsm.Run().execute(send)
    assert caught.value.__cause__ is error


async def test_a_nested_writes_word_is_not_the_outer_ones():
    @fsm.write
    async def inner():
        raise fsm.NotApplied

    @fsm.write
    async def outer():
        await inner()

    assert [e.tool_name for e in (await stopped(fsm.Run(), outer)).uncertain] == ["outer"]


async def test_arguments_that_do_not_fit_are_an_ordinary_error(bank):
    run = fsm.Run()
    with pytest.raises(TypeError, match="refund"):
        await run.execute(bank.tool(), order="42")
    assert (run.state, run.outcome.uncertain) == ("failed", ())


async def test_a_cancelled_write_gets_time_to_finish_and_is_replayed_once(bank, payments, chat):
    run, refund = chat(grace=60), bank.tool()
    payments.fail_next("hang_after_landing")
    async with running(run, refund, "42"):
        await payments.held.reached()
        run.cancel()
        await anyio.sleep(0.02)
        payments.release()
    assert (run.state, [run.outcome.steps[0].result]) == ("cancelled", payments.refunds)
    again = chat()
    assert [await again.execute(refund, "42")] == payments.refunds
    assert again.outcome.steps[0].replayed
    await chat().execute(refund, "42")
    assert len(payments.refunds) == 2


@pytest.mark.parametrize(("reconciles", "state"), [(False, "effect_uncertain"), (True, "cancelled")])
async def test_a_write_that_outlasts_half_the_grace_is_cut_off(bank, payments, chat, reconciles, state):
    run = chat(grace=2)
    payments.fail_next("hang_after_landing")
    lookup = (lambda effect: fsm.Applied(payments.refunds[0])) if reconciles else None
    async with running(run, bank.tool(reconcile=lookup), "42"):
        await payments.held.reached()
        watch = Stopwatch()
        run.cancel()
    assert watch.within(2)
    assert not watch.within(0.95 - SLACK)
    await payments.hung_up.reached()
    assert (run.state, run.outcome.stop_reason, run.outcome.stored) == (state, "cancel", True)


async def test_a_write_is_told_at_once_and_the_agent_is_not_unwound_under_it():
    run, order = fsm.Run(grace=60), []

    @fsm.write
    async def send():
        run.cancel()
        order.append(fsm.current_step().stopping)
        await anyio.sleep(0.05)
        order.append("sent")

    async def agent():
        try:
            await send()
        finally:
            order.append("client closed")

    await stopped(run, agent, by=fsm.RunCancelled)
    assert order == [True, "sent", "client closed"]


async def test_reworded_arguments_are_told_what_happened_until_the_model_has_answered(bank, payments, chat):
    payments.fail_next("lose_reply")
    await stopped(chat(), bank.tool(), "42")
    refund = bank.tool(reconcile=bank.lookup)

    async def agent():
        for _ in range(2):
            with pytest.raises(fsm.AlreadyApplied, match=r"not sent.*re_1") as caught:
                await refund("42", 99)
        assert caught.value.result is None
        await think()
        await refund("42", 99)

    await chat().execute(agent)
    assert [each["cents"] for each in payments.refunds] == [100, 99]


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("in_flight", [False, True])
async def test_a_caller_that_gives_up_and_asks_again_gets_the_result(bank, payments, chat, threaded, in_flight):
    run, returned = chat(), Flag()
    tool = fsm.write(bank.refund_sync) if threaded else bank.tool()
    payments.fail_next("hang_after_landing")

    async def refund():
        if threaded:
            return await anyio.to_thread.run_sync(lambda: (tool("42"), returned.set())[0], abandon_on_cancel=True)
        return await tool("42")

    async def let_go():
        await anyio.sleep(0.05)
        payments.release()

    async def agent():
        async with anyio.create_task_group() as group:
            group.start_soon(refund)
            await payments.held.reached()
            group.cancel_scope.cancel()
        await think()
        if not in_flight:
            payments.release()
            await (returned.wait() if threaded else until(run, lambda r: r.effect_status == "confirmed"))
        return (await together(partial(result_or_told, refund, told=threaded), let_go))[0]

    assert [await run.execute(agent)] == payments.refunds


async def test_calls_go_in_parallel_and_a_twin_is_told(bank, payments, chat):
    refund, run = bank.tool(), chat()
    payments.fail_next("hang_after_landing", times=2)
    twin = partial(result_or_told, partial(refund, "42", 1), told=True)

    async def later_twin():
        await payments.held.reached(2)
        return await twin()

    async with running(run, together, partial(refund, "42", 1), partial(refund, "42", 2), later_twin) as ending:
        await eventually(lambda: len(run._attempt.steps.open) == 3)
        payments.release()
    assert ending.value[0] == ending.value[2] != ending.value[1]
    assert len(payments.refunds) == 2


async def test_a_second_run_waits_for_a_write_in_flight(bank, payments, chat):
    refund = bank.tool()
    payments.fail_next("hang_after_landing")
    async with running(chat(), refund, "42") as first:
        await payments.held.reached()
        async with running(run := chat(), refund, "42") as second:
            await until(run, lambda record: record.trigger == "start_tool")
            payments.release()
    assert [first.value] == [second.value] == payments.refunds


async def test_a_write_runs_on_when_a_sibling_fails(bank, payments, chat):
    payments.fail_next("hang_before_landing")

    async def failing():
        await payments.held.reached()
        raise KeyError

    async with running(run := chat(grace=60), together, partial(bank.tool(), "42"), failing):
        await until(run, lambda record: record.trigger == "fail")
        payments.release()
    assert (run.state, run.outcome.steps[0].effect_status, len(payments.refunds)) == ("failed", "confirmed", 1)


@pytest.mark.parametrize("around", [fsm.read, lambda tool: lambda: fsm.Run().execute(tool)])
async def test_a_write_is_unseen_if_the_result_around_it_is_lost(bank, payments, chat, around):
    refund, failures = bank.tool(), [ConnectionError]

    async def process():
        result = await refund("42")
        if failures:
            raise failures.pop()
        return result

    async def agent():
        with pytest.raises(ConnectionError):
            await around(process)()
        await think()
        await around(process)()
        assert len(payments.refunds) == 1
        await around(process)()

    await chat().execute(agent)
    assert len(payments.refunds) == 2


@pytest.mark.parametrize("checkpoint", [False, True])
async def test_a_stopped_runs_write_is_lost_for_the_next_run_even_after_a_checkpoint(bank, payments, chat, checkpoint):
    refund, run = bank.tool(), chat()

    async def agent():
        result = await refund("42")
        if checkpoint:
            await run.checkpoint(result)
        run.cancel()

    await stopped(run, agent)
    await chat().execute(refund, "42")
    assert len(payments.refunds) == 1


async def test_a_call_id_is_no_key_and_a_call_that_its_framework_gave_up_on_is_replayed(bank, payments, chat):
    refund = bank.tool()

    async def call(cents, reply, *, give_up=False):
        tool_call = ToolCall("call_0", reply=reply)
        with tool_call.serving():
            result = await refund("42", cents)
        if give_up:
            tool_call.leave()
        return result

    async def agent():
        assert await call(1, first := object(), give_up=True) == await call(1, first)
        await call(2, second := object())
        await result_or_told(partial(call, 2, second), told=True)
        await call(2, object())

    await chat().execute(agent)
    assert [each["cents"] for each in payments.refunds] == [1, 2, 2]


@pytest.mark.parametrize(
    ("verdict", "result", "sent"), [(fsm.Applied({"id": "x"}), "x", 1), (fsm.NotApplied(), "re_1", 2)]
)
async def test_a_reviewer_settles_an_uncertain_write(bank, payments, chat, store, verdict, result, sent):
    payments.fail_next("lose_request")
    (effect,) = (await stopped(chat(), bank.tool(), "42")).uncertain
    assert [each.idempotency_key for each in fsm.uncertain(store)] == [effect.idempotency_key]
    fsm.resolve(effect.idempotency_key, verdict, store)
    with pytest.raises(fsm.CannotResolve, match="not uncertain"):
        fsm.resolve(effect.idempotency_key, fsm.NotApplied() if sent == 1 else fsm.Applied(), store)
    assert (await chat().execute(bank.tool(), "42"))["id"] == result
    assert (payments.keys[0], len(set(payments.keys))) == (effect.idempotency_key, sent)


async def test_a_result_with_no_json_form_leaves_the_write_confirmed(chat):
    landed, run = [], chat()

    @fsm.write
    def send():
        landed.append(1)
        fsm.current_run().cancel()
        return object()

    assert (await stopped(run, send, by=fsm.RunCancelled)).steps[0].effect_status == "confirmed"
    with pytest.raises(fsm.AlreadyApplied, match="not available"):
        await chat().execute(send)
    assert landed == [1]


async def test_a_resume_keeps_turns_usage_checkpoint_and_uncertainty(bank, payments):
    store = fsm.open_store(":memory:")
    run = fsm.Run(store=store)
    payments.fail_next("lose_reply")

    async def agent(refund):
        await think({"usage": {"input_tokens": 2, "output_tokens": 1}})
        await fsm.current_run().checkpoint({"at": "refund"})
        return await refund("42")

    assert (await stopped(run, agent, bank.tool())).resumable
    await stopped(fsm.Run.resume(run.id, store=store), think, by=fsm.EffectUncertain)
    resumed = fsm.Run.resume(run.id, store=store)
    assert resumed.restored == {"at": "refund"}
    assert [await resumed.execute(agent, bank.tool(reconcile=bank.lookup))] == payments.refunds
    assert (resumed.outcome.turns, resumed.outcome.resumable) == (3, False)
    with pytest.raises(fsm.NotResumable, match="completed"):
        fsm.Run.resume(run.id, store=store)


@pytest.mark.parametrize("resumable", [False, True])
async def test_resumable_is_true_only_if_resume_accepts(store, resumable):
    run = fsm.Run(store=store)
    outcome = await stopped(run, lambda: run.cancel(resumable=resumable))
    try:
        accepted = bool(fsm.Run.resume(run.id, store=store))
    except fsm.NotResumable:
        accepted = False
    assert outcome.resumable == accepted == (resumable and store.keeps_runs)


def test_a_write_made_through_a_loop_of_its_own_is_guarded_too(bank, payments):
    payments.fail_next("lose_reply")
    refund = bank.tool(reconcile=bank.lookup)
    assert [fsm.Run().execute_sync(lambda: asyncio.run(refund("42")))] == payments.refunds


def test_a_digest_is_the_same_in_another_process():
    values = "{'b': {'x', 'y', 'z'}, 'a': [1.0, None, b'raw']}"
    program = f"from agentfsm.extension import digest; print(digest({values}))"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == digest({"a": (1, None, b"raw"), "b": {"z", "y", "x"}})


async def test_sync_code_on_the_loop_does_not_wait_for_a_lookup_that_needs_the_loop(release):
    looking = Flag()

    async def look_up(effect):
        looking.set()
        await release.wait()
        return fsm.Applied("receipt")

    @fsm.write(reconcile=look_up)
    async def pay():
        raise ConnectionError

    @fsm.read
    @asynccontextmanager
    async def page():
        yield "page"

    async def browse():
        await looking.wait()
        with pytest.raises(fsm.StepError, match="not settled yet"):
            fsm.read(str)()
        release.set()
        async with page() as text:
            return text

    assert await fsm.Run(deadline=20).execute(together, pay, browse) == ["receipt", "page"]


async def uploading():
    yield "half"
    raise ConnectionError


async def upload_in_chunks(**options):
    return [chunk async for chunk in fsm.write(uploading, name="upload", **options)()]


async def upload_by_lambda(**options):
    return await fsm.write(lambda: anyio.sleep(0), name="upload", **options)()


@pytest.mark.parametrize("agent", [upload_in_chunks, upload_by_lambda])
async def test_a_stored_result_does_not_stand_in_for_a_stream_or_an_awaitable(chat, store, agent):
    (effect,) = (await stopped(chat(), upload_in_chunks)).uncertain
    fsm.resolve(effect.idempotency_key, fsm.Applied("receipt"), store)
    with pytest.raises(fsm.AlreadyApplied):
        await chat().execute(agent)


async def test_a_stream_that_its_lookup_confirms_gets_no_made_up_chunk():
    with pytest.raises(fsm.AlreadyApplied, match="receipt"):
        await fsm.Run().execute(upload_in_chunks, reconcile=lambda effect: fsm.Applied("receipt"))


async def test_a_write_that_is_called_after_the_end_leaves_the_outcome_stored():
    store, contexts = MemoryStore(), []
    run = fsm.Run(store=store)
    await run.execute(lambda: contexts.append(copy_context()))
    with pytest.raises(fsm.Refused):
        await anyio.to_thread.run_sync(contexts[0].run, fsm.write(print))
    assert run.outcome.stored


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Trio lets no coroutine be driven by hand.
async def test_a_step_that_waits_for_a_verdict_is_skipped_in_the_outcome_before_its_caller_wakes(anyio_backend):
    run, looking, verdict, ended = fsm.Run(), Flag(), Flag(), []

    async def lookup(effect):
        looking.set()
        await verdict.wait()

    @fsm.write(reconcile=lookup)
    async def refund():
        raise ConnectionError

    async def never_woken():
        await looking.wait()
        call = echo()
        call.send(None)  # It waits, in a task that gets no further turn.
        ended.append(call)
        verdict.set()

    outcome = await stopped(run, together, refund, never_woken)
    ended[0].close()
    assert statuses(outcome) == [("refund", "effect_uncertain"), ("echo", "skipped")]


async def test_a_stop_interrupts_a_lookup_that_hangs():
    run, unwound = fsm.Run(grace=0.3), Flag()

    async def look_up(effect):
        run.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            unwound.set()

    @fsm.write(reconcile=look_up, timeout=60)
    async def refund():
        raise ConnectionError

    await stopped(run, refund, by=fsm.EffectUncertain)
    with anyio.fail_after(5):
        await unwound.wait()


def test_the_result_of_a_told_write_is_never_serialised():
    dumped = []

    class Screenshot(pydantic.BaseModel):
        @pydantic.model_serializer
        def dump(self):
            dumped.append(self)

    fsm.Run().execute_sync(fsm.write(lambda: Screenshot(), on_uncertain="tell"))
    assert not dumped


def test_a_completed_run_with_no_conversation_keeps_its_id_until_it_is_pruned_with_its_writes():
    store = fsm.open_store(":memory:")
    fsm.Run(id="job", store=store).execute_sync(fsm.write(str))
    with pytest.raises(fsm.RunExists):
        fsm.Run(id="job", store=store).execute_sync(str)
    assert prune(store, 4e9) == (1, 1)


def test_no_run_is_resumed_from_inside_another():
    store = fsm.open_store(":memory:")
    with pytest.raises(ZeroDivisionError):
        fsm.Run(id="job", store=store).execute_sync(divmod, 1, 0)
    with pytest.raises(fsm.NotResumable, match="inside another"):
        fsm.Run(store=store).execute_sync(fsm.Run.resume, "job", store=store)


def test_a_verdict_may_be_repeated_and_not_changed():
    store = fsm.open_store(":memory:")
    with pytest.raises(fsm.EffectUncertain):
        fsm.Run(store=store).execute_sync(fsm.write(divmod), 1, 0)
    (effect,) = fsm.uncertain(store)
    for _ in range(2):
        fsm.resolve(effect.idempotency_key, fsm.Applied("receipt"), store)
    for verdict in (fsm.Applied("another"), fsm.NotApplied()):
        with pytest.raises(fsm.CannotResolve):
            fsm.resolve(effect.idempotency_key, verdict, store)
