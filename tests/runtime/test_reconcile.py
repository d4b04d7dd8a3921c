"""Lookups outside a run."""

import anyio
import pytest

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from agentfsm.store.memory import MemoryStore
from tests.runtime.kit import Flag, stopped, stubborn

SENT, ANSWERS = [], []


async def refund(order):
    SENT.append(fsm.current_step().idempotency_key)
    raise OSError


async def find(effect):
    answer = ANSWERS.pop(0)
    return await answer(effect) if callable(answer) else answer


def answers(*given):
    """Every reply is lost, and the lookup gives each of these in turn."""
    SENT[:], ANSWERS[:] = [], given


def chat(store):
    return fsm.Run(store=store, conversation="chat")


def said(effect):
    return [lookup.answer for lookup in effect.lookups]


async def test_each_answer_is_stored_and_a_confirmed_result_reaches_the_next_run(store):
    answers(None, True, fsm.Applied("re_1"))
    write = fsm.write(refund, reconcile=find)
    assert said((await stopped(chat(store), write, "42")).uncertain[0]) == ["could not tell"]
    [still] = await fsm.reconcile(write, store=store)
    assert (still.status, [still]) == ("uncertain", fsm.uncertain(store)) and "returned a bool" in said(still)[1]
    [settled] = await fsm.reconcile(write, find, store=store)
    assert (settled.status, said(settled)[2:], settled.error) == ("confirmed", ["said applied"], "OSError")
    assert (await chat(store).execute(write, "42"), len(SENT)) == ("re_1", 1)


def test_a_lookup_that_was_added_later_rules_a_write_out_and_its_key_is_reused(store):
    answers(fsm.NotApplied())
    for _ in range(2):
        with pytest.raises(fsm.EffectUncertain):
            chat(store).execute_sync(fsm.write(refund), "42")
        if len(SENT) == 1:
            assert fsm.reconcile_sync(find, store=store) == []
            assert fsm.reconcile_sync(fsm.write(refund, reconcile=find), store=store)[0].status == "not_applied"
    assert [SENT[0]] * 2 == SENT


async def test_a_lookup_settles_an_integrations_write_and_a_namesake_does_not(store):
    answers(None, fsm.Applied())
    tools = Tools([refund], writes={"refund": {"reconcile": find}})
    call = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"order": "42"}'}}
    await stopped(chat(store), tools.run, {"role": "assistant", "tool_calls": [call]}, [])
    namesake = fsm.write(lambda order: None, name="refund", reconcile=lambda effect: fsm.NotApplied())
    assert await fsm.reconcile(namesake, store=store) == []
    assert [effect.status for effect in await fsm.reconcile(namesake, find, store=store)] == ["confirmed"]


async def test_a_write_that_two_lookups_fit_is_left_alone(store):
    answers(None)
    await stopped(chat(store), fsm.write(refund, reconcile=find), "42")
    assert await fsm.reconcile(find, fsm.write(refund, reconcile=lambda _: fsm.NotApplied()), store=store) == []


async def test_not_applied_is_dropped_once_a_run_has_taken_the_write(store):
    asked, taken = Flag(), Flag()

    async def slow(effect):
        asked.set()
        await taken.wait()
        return fsm.NotApplied()

    answers(None, slow, None)
    write = fsm.write(refund, reconcile=find)
    await stopped(chat(store), write, "42")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: fsm.reconcile(write, store=store))
        await asked.wait()
        await stopped(chat(store), write, "42")
        taken.set()
    assert said(fsm.uncertain(store)[0]) == ["could not tell", "could not tell", "said not applied"]


async def test_not_applied_is_not_believed_while_the_write_still_runs(store, release):
    write = fsm.write(stubborn, timeout=0.01, reconcile=lambda _: fsm.NotApplied())
    await stopped(fsm.Run(store=store, grace=0.2), write, release)
    [effect] = await fsm.reconcile(write, store=store)
    release.set()
    assert effect.status == "uncertain" and "still running" in said(effect)[-1]


async def test_a_cancel_reaches_the_lookup_and_stores_nothing(store):
    scope, unwound = anyio.CancelScope(), Flag()

    async def hang(effect):
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            unwound.set()

    answers(None, hang)
    write = fsm.write(refund, reconcile=find)
    await stopped(chat(store), write, "42")
    with anyio.fail_after(3):
        with scope:
            await fsm.reconcile(write, store=store)
        await unwound.wait()
    assert said(fsm.uncertain(store)[0]) == ["could not tell"]


def test_mistakes_are_refused(store):
    for given, words in [((), "Give reconcile the writes"), ((store,), "store="), ((fsm.write(refund),), "no lookup")]:
        with pytest.raises((TypeError, ValueError), match=words):
            fsm.reconcile_sync(*given)


async def test_a_stop_that_comes_just_before_a_lookup_keeps_it_from_being_called():
    class Stopping(MemoryStore, fsm.Observer):
        sweep = None

        def run_started(self, run):
            self.sweep = run

        def transaction(self, *, write=True, durable=False):
            if write and self.sweep is not None:
                self.sweep.cancel()
            return super().transaction()

    store = Stopping(keeps_runs=True)
    answers(None, fsm.Applied())
    await stopped(chat(store), fsm.write(refund, reconcile=find), "42")
    forget = fsm.observe(store)
    with pytest.raises(fsm.RunCancelled):
        await fsm.reconcile(find, store=store)
    forget()
    assert len(ANSWERS) == 1
