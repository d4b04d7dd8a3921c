"""Pauses and stored questions, on every store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

import agentfsm as fsm
from agentfsm.store.pruning import prune
from agentfsm.testing import VirtualClock
from tests.runtime.kit import Flag, echo, eventually, hold, running, statuses, stopped, think, together
from tests.store.conftest import store  # noqa: F401


class Shop:
    def __init__(self, store):  # noqa: F811
        self.store, self.sent = store, []
        sent = self.sent.append

        @fsm.write(approve=True, subject=lambda order: f"order {order}", details=lambda cents: {"cents": cents})
        async def refund(order, cents):
            sent((order, cents))
            return "refunded"

        self.refund = refund

    async def agent(self, *calls):
        await think()
        results = []
        for call in calls or [("42", 500)]:
            try:
                results.append(await self.refund(*call))
            except fsm.NotApproved as refusal:
                results.append(str(refusal))
        return results

    def new(self, id="job", **options):
        return fsm.Run(id=id, store=self.store, **{"pause_after": 0, **options})

    def resumed(self):
        return fsm.Run.resume("job", store=self.store, pause_after=0)

    async def question_of(self, run, *calls, agent=None):
        outcome = await stopped(run, agent or self.agent, *calls, by=fsm.RunPaused)
        (question,) = outcome.questions
        assert (outcome.resumable, question in fsm.questions(self.store)) == (True, True)
        return question

    def answer(self, question, value=True, **options):
        return fsm.answer(question.id, value, store=self.store, **options)


@pytest.fixture
def shop(store):  # noqa: F811
    return Shop(store)


@fsm.read
async def pick(what):
    return await fsm.current_step().wait_for_answer(f"Which {what}?")


# Pausing


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_pause_lets_the_step_in_flight_finish_and_starts_no_other(shop, by_id):
    run, started, release = shop.new(), Flag(), Flag()

    async def agent():
        await think()
        return await echo(await hold(started, release, "held"))

    async with running(run, agent) as ending:
        await started.wait()
        assert fsm.pause("job", store=shop.store) if by_id else run.pause() is None
        await eventually(lambda: run.state == "draining")
        release.set()
    assert isinstance(ending.error, fsm.RunPaused)
    assert statuses(run.outcome)[1:] == [("hold", "succeeded"), ("echo", "skipped")]
    assert not fsm.pause("job", store=shop.store) and not fsm.pause("other", store=shop.store)
    assert await shop.resumed().execute(agent) == "held"


async def test_a_run_pauses_only_once_all_that_it_has_open_waits(shop):
    run, started, release = shop.new(), Flag(), Flag()

    async def agent():
        await together(partial(hold, started, release), partial(shop.refund, "42", 500))

    async with running(run, agent):
        await eventually(lambda: run.waiting)
        await anyio.sleep(0.05)
        assert run.state == "running_tools"
        release.set()
    assert (run.state, dict(statuses(run.outcome))) == ("paused", {"hold": "succeeded", "refund": "cancelled"})


async def test_a_write_that_asks_after_it_has_started_is_not_paused_into_doubt(shop):
    run = shop.new()

    @fsm.write
    async def confirm():
        return await fsm.current_step().wait_for_answer("Sure?"), await shop.refund("42", 5)

    async with running(run, confirm) as ending:
        for stored in (0, 1):
            await eventually(lambda: run.waiting)
            await anyio.sleep(0.05)
            assert len(fsm.questions(shop.store)) == stored
            run.answer(run.waiting[0].step_id, True)
    assert ending.value == (True, "refunded")


async def test_a_question_in_a_child_pauses_the_root(shop):
    async def agent():
        return await fsm.Run().execute(shop.agent)

    shop.answer(await shop.question_of(shop.new(), agent=agent))
    assert await shop.resumed().execute(agent) == ["refunded"]


def test_pause_after_needs_a_store():
    with pytest.raises(ValueError, match="store"):
        fsm.Run(pause_after=1)


# A resume and its answers


async def test_a_question_outlives_a_pause_without_its_arguments(shop):
    question = await shop.question_of(shop.new(conversation="chat"))
    assert (question.title, question.details, question.content) == ("refund for order 42", {"cents": 500}, None)
    assert (question.run_id, question.conversation) == ("job", "chat")
    assert await shop.question_of(shop.resumed()) == question
    prune(shop.store, 4e9)
    with pytest.raises(TypeError, match="True or False"):
        shop.answer(question, "no")
    assert (shop.answer(question), shop.answer(question, False), fsm.questions(shop.store)) == (True, False, [])
    prune(shop.store, 4e9)
    assert (await shop.resumed().execute(shop.agent), shop.sent) == (["refunded"], [("42", 500)])


async def test_an_approval_is_for_the_same_call_and_no_other_and_once(shop):
    shop.answer(await shop.question_of(shop.new()))
    other = await shop.question_of(shop.resumed(), ("42", 501))
    again = await shop.question_of(shop.resumed(), ("42", 500), ("42", 500))
    assert (shop.sent, other.details, again.details) == ([("42", 500)], {"cents": 501}, {"cents": 500})


async def test_an_approval_whose_write_was_turned_down_is_not_used_again(shop):
    @fsm.write(approve=True)
    async def refund():
        raise fsm.NotApplied

    first = await shop.question_of(shop.new(), agent=refund)
    shop.answer(first)
    with pytest.raises(fsm.NotApplied):
        await shop.resumed().execute(refund)
    assert (await shop.question_of(shop.resumed(), agent=refund)).id != first.id


async def test_a_refusal_and_its_reason_hold_for_each_resume_from_before_it(shop):
    calls = ("1", 5), ("2", 5)
    shop.answer(await shop.question_of(shop.new(), *calls), False, reason="It was used.")
    shop.answer(await shop.question_of(shop.resumed(), *calls))
    refusal, result = await shop.resumed().execute(shop.agent, *calls)
    assert (refusal.endswith("The reason: It was used."), result, shop.sent) == (True, "refunded", [("2", 5)])


async def test_the_same_question_twice_is_answered_twice(shop):
    async def agent():
        return await pick("card"), await pick("card")

    shop.answer(await shop.question_of(shop.new(), agent=agent), "first")
    shop.answer(await shop.question_of(shop.resumed(), agent=agent), "second")
    assert await shop.resumed().execute(agent) == ("first", "second")


async def test_a_checkpoint_spends_the_answers_before_it(shop):
    async def agent():
        run = fsm.current_run()
        if (first := run.restored) is None:
            await run.checkpoint(first := await pick("card"))
            run.pause()
        return first, await pick("card")

    question = await shop.question_of(shop.new(), agent=agent)
    assert (question.content, shop.answer(question, {"last4": "4242"})) == ("Which card?", True)
    await stopped(shop.resumed(), agent, by=fsm.RunPaused)
    shop.answer(await shop.question_of(shop.resumed(), agent=agent), None)
    assert await shop.resumed().execute(agent) == ({"last4": "4242"}, None)


# Live runs


async def test_a_live_run_takes_an_answer_from_the_store_and_any_object_from_its_own_process(shop):
    run, thing = shop.new(pause_after=None), object()

    async def agent():
        return await shop.agent(), await pick("thing")

    async with running(run, agent) as ending:
        await eventually(lambda: run.waiting)
        assert shop.answer(run.waiting[0])
        await eventually(lambda: run.waiting and run.waiting[0].name == "pick")
        assert run.answer(run.waiting[0].step_id, thing)
    assert ending.value == (["refunded"], thing)


async def test_a_question_ends_with_a_step_that_times_out_and_outlives_a_shutdown(shop):
    run = shop.new(pause_after=None)

    async def agent():
        with pytest.raises(fsm.StepTimedOut):
            await fsm.read(pick.__wrapped__, timeout=0.1)("card")
        await shop.agent()

    async with running(run, agent):
        await eventually(lambda: run.waiting and run.waiting[0].approval)
        run.cancel(resumable=True)
    assert [question.name for question in fsm.questions(shop.store)] == ["refund"]


async def test_a_new_run_in_the_conversation_ends_the_wait_of_a_live_one(shop):
    run = shop.new(conversation="chat", pause_after=None)
    async with running(run, shop.agent) as ending:
        await eventually(lambda: run.waiting)
        await shop.new("elsewhere", conversation="other").execute(think)
        assert len(fsm.questions(shop.store)) == 1
        await shop.new("next", conversation="chat").execute(think)
    assert ("a newer run" in ending.value[0], shop.sent) == (True, [])


# Races


def at_once(*calls):
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: (barrier.wait(), call())[1], calls))


@pytest.mark.parametrize("rival", ["answer", "cancel", "new run"])
def test_an_answer_and_its_rival_have_one_winner(shop, rival):
    for number in range(8):
        id, shop.sent[:] = f"job{number}", []
        question = anyio.run(shop.question_of, shop.new(id, conversation=id))
        rivals = {
            "answer": partial(shop.answer, question, False),
            "cancel": partial(fsm.cancel, id, store=shop.store),
            "new run": partial(shop.new(f"next{number}", conversation=id).execute_sync, int),
        }
        order = (-1) ** number
        approved, other = at_once(*[partial(shop.answer, question), rivals[rival]][::order])[::order]
        assert question.id not in [each.id for each in fsm.questions(shop.store)] and not shop.answer(question)
        assert rival != "answer" or approved != other
        try:
            fsm.Run.resume(id, store=shop.store, pause_after=0).execute_sync(shop.agent)
        except (fsm.NotResumable, fsm.RunPaused) as error:
            assert isinstance(error, fsm.NotResumable) == (rival == "cancel")
        assert len(shop.sent) == (approved and rival != "cancel")


async def test_an_answer_here_and_one_from_elsewhere_have_one_winner(shop):
    for number in range(8):
        run, shop.sent[:] = shop.new(f"job{number}", pause_after=None), []
        async with running(run, shop.agent):
            await eventually(lambda: run.waiting)  # noqa: B023
            (question,), here = run.waiting, bool(number % 2)
            won = at_once(partial(run.answer, question.step_id, here), partial(shop.answer, question, not here))
        assert (sorted(won), len(shop.sent)) == ([False, True], won[0] == here)


async def test_each_question_of_a_step_gets_the_whole_of_pause_after(shop):
    @fsm.read
    async def interview():
        return [await fsm.current_step().wait_for_answer(question) for question in ("Who?", "Why?")]

    with VirtualClock() as clock:
        run = shop.new(pause_after=4)
        async with running(run, interview) as ending:
            for question in ("Who?", "Why?"):
                await eventually(lambda: [each.content for each in run.waiting] == [question])  # noqa: B023
                clock.advance(2.01)
                assert run.state == "running_tools"
                assert run.answer(run.waiting[0].step_id, question.lower())
    assert ending.value == ["who?", "why?"]


async def test_a_write_that_is_stopped_just_before_it_asks_leaves_no_question(shop):
    @fsm.write(approve=True)
    async def book(seats):
        shop.sent.append(seats)

    class Seats:
        """The arguments are read once to identify the call, and again just before the question."""

        def tolist(self):
            readings.append(True)
            if len(readings) == 2:
                run.pause()
            return [7]

    readings, run = [], shop.new()
    outcome = await stopped(run, book, Seats(), by=fsm.RunPaused)
    assert (statuses(outcome), outcome.questions, fsm.questions(shop.store)) == ([("book", "skipped")], (), [])
