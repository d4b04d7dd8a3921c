"""What becomes of a call when an earlier write's result is lost, and the options that change it."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial

import anyio
import pytest

import agentfsm as fsm
from agentfsm.extension import ToolCall, async_backend
from agentfsm.store.memory import MemoryStore
from agentfsm.store.pruning import prune
from tests.runtime.kit import Flag, eventually, running, statuses, stopped, think, together


@pytest.fixture
def chat(store):
    return partial(fsm.Run, store=store, conversation="chat", deadline=60)


@pytest.fixture
def kept(tmp_path):
    with fsm.open_store(tmp_path / "runs.db") as store:
        yield store


@pytest.fixture
def landed():
    return []


@pytest.fixture
def tool(landed):
    async def book(seat):
        landed.append(seat)
        return f"booked {seat}"

    return partial(fsm.write, book)


async def then_stop(run, *calls):
    """Makes the calls in a run that is then cancelled, so that their results are lost."""

    async def agent():
        for call in calls:
            await call()
        run.cancel(resumable=True)

    return await stopped(run, agent, by=fsm.RunCancelled)


async def told(call, *args):
    with pytest.raises(fsm.AlreadyApplied) as caught:
        await call(*args)
    return caught.value


# Lost writes


async def test_one_notice_tells_of_all_and_each_write_then_answers_its_own_arguments_once(chat, tool, landed):
    book = tool()
    await then_stop(chat(), *(partial(book, seat) for seat in "abcdefg"))

    async def agent():
        first = await told(book, "x")
        assert [effect.result for effect in first.effects] == [f'"booked {seat}"' for seat in "cdefg"]
        assert "2 more" in str(first) and first.result is None
        await told(book, "x")
        await think()
        await book("x")
        repeat = await told(book, "b")
        assert repeat.result == "booked b"
        repeat.acknowledge()
        await book("b")

    await chat().execute(agent)
    await chat().execute(book, "c")
    assert landed == [*"abcdefg", "x", "b", "c"]


async def test_a_model_call_that_began_before_the_notice_does_not_acknowledge_it(chat, tool, landed):
    book, asked, noticed = tool(), Flag(), Flag()
    await then_stop(chat(), partial(book, "a"))

    @fsm.model
    async def slow():
        asked.set()
        await noticed.wait()

    async def call():
        await asked.wait()
        await told(book, "b")
        noticed.set()

    async def agent():
        await together(slow, call)
        await told(book, "b")

    await chat().execute(agent)
    assert landed == ["a"]


@pytest.mark.parametrize("on_uncertain", ["stop", "tell"])
async def test_a_write_that_may_have_been_undone_is_told_and_not_replayed(chat, tool, landed, on_uncertain):
    book, unbook = tool(), fsm.write(lambda: landed.clear(), name="unbook", on_uncertain=on_uncertain)
    await then_stop(chat(), partial(book, "a"), partial(anyio.to_thread.run_sync, unbook))

    async def agent():
        assert "Sent after that: unbook." in str(await told(book, "a"))
        await think()
        await book("a")

    await chat().execute(agent)
    assert landed == ["a"]


async def test_a_notice_can_be_pickled(chat, tool):
    await then_stop(chat(), partial(tool(), "a"))
    notice = await chat().execute(told, tool(), "b")
    copy = pickle.loads(pickle.dumps(notice))
    assert (str(copy), copy.effects) == (str(notice), notice.effects)


async def test_a_call_whose_history_holds_the_result_is_sent(chat, tool, landed):
    book = tool()

    async def call(history):
        with ToolCall("id\0", mark=lambda: "mark", answered=lambda effect: effect.call_mark in history).serving():
            return await book("a")

    await then_stop(chat(), partial(call, []))
    await then_stop(chat(), partial(call, []))
    assert landed == ["a"]
    await chat().execute(call, ["mark"])
    assert landed == ["a", "a"]


async def test_what_a_framework_gave_up_on_is_lost_only_through_an_integration(chat, tool, landed):
    book = tool()

    async def through_integration(seat):
        with (call := ToolCall()).serving():
            await book(seat)
        return call

    async def agent():
        (await through_integration("a")).leave()
        await book("b")
        await told(through_integration, "c")

    await chat().execute(agent)
    assert landed == ["a", "b"]


# Resumes


async def test_a_resume_replays_its_path_and_names_what_it_never_asked_for(kept, tool, landed):
    book = tool(subject=lambda seat: seat)
    await then_stop(fsm.Run(id="r", store=kept), *(partial(book, seat) for seat in "aab"))
    run = fsm.Run.resume("r", store=kept)
    assert await run.execute(together, partial(book, "a")) == ["booked a"]
    assert [effect.subject for effect in run.outcome.not_asked_again] == ["a", "b"]
    assert "not asked for again: book for a, book for b" in str(run.outcome)
    assert landed == list("aab")


async def test_a_checkpoint_keeps_only_the_results_that_its_attempt_has_got(kept, tool, landed):
    book = tool()

    def checkpoint():
        return fsm.current_run().checkpoint(None)

    await then_stop(fsm.Run(id="r", store=kept), partial(book, "a"))
    await then_stop(fsm.Run.resume("r", store=kept), checkpoint)
    await then_stop(fsm.Run.resume("r", store=kept), partial(book, "a"), checkpoint)
    assert landed == ["a"]
    await fsm.Run.resume("r", store=kept).execute(book, "a")
    assert landed == ["a", "a"]


async def test_a_resume_is_given_again_what_its_run_was_given_even_after_a_prune(kept, tool, landed):
    book, chat = tool(subject=lambda seat: seat), partial(fsm.Run, store=kept, conversation="chat")
    await then_stop(chat(), partial(book, "a"))
    await then_stop(chat(id="second"), partial(book, "a"), partial(book, "b"))
    await chat().execute(told, book, "a")
    prune(kept, time.time() + 60)
    assert await fsm.Run.resume("second", store=kept).execute(book, "a") == "booked a"
    assert landed == ["a", "b"]


@pytest.mark.parametrize("step", [-3600, 3600])
async def test_a_step_of_the_wall_clock_changes_no_order(kept, tool, landed, monkeypatch, step):
    book, chat, now = tool(), partial(fsm.Run, store=kept, conversation="chat"), time.time
    await chat().execute(book, "a")
    monkeypatch.setattr(time, "time", lambda: now() + step)
    await then_stop(chat(id="r"), partial(book, "a"))
    monkeypatch.setattr(time, "time", now)
    await chat().execute(book, "a")
    await fsm.Run.resume("r", store=kept).execute(book, "a")
    assert landed == ["a", "a"]


async def test_nobody_is_asked_to_approve_a_write_that_has_happened(kept, tool, landed):
    await then_stop(fsm.Run(id="r", store=kept), partial(tool(), "a"))
    assert await fsm.Run.resume("r", store=kept, deadline=5).execute(tool(approve=True), "a") == "booked a"
    assert landed == ["a"]


async def test_a_live_run_with_a_write_in_flight_is_not_resumable(kept, release):
    entered = Flag()

    @fsm.write
    async def send():
        entered.set()
        await release.wait()

    async with running(fsm.Run(id="r", store=kept), send):
        await entered.wait()
        with pytest.raises(fsm.NotResumable, match="still running"):
            await fsm.Run.resume("r", store=kept).execute(send)
        release.set()


# Keys


@pytest.mark.parametrize("adds_its_key", [False, True])
async def test_a_key_is_reused_once_after_a_lookup_and_never_after_a_decline(chat, adds_its_key):
    keys, errors = [], [fsm.NotApplied, OSError, OSError, None]

    @fsm.write(reconcile=lambda effect: fsm.NotApplied())
    async def charge(payload):
        keys.append(key := fsm.current_step().idempotency_key)
        payload.update({"key": key} if adds_its_key else {})
        if error := errors.pop(0):
            raise error

    async def agent(payload):
        for _ in range(3):
            with pytest.raises(fsm.NotApplied):
                await charge(payload)
        await charge(payload)

    await chat().execute(agent, {"cents": 5})
    assert [keys.index(key) for key in keys] == [0, 1, 1, 3]


async def test_a_decline_is_one_even_if_its_error_is_falsy(chat, landed):
    class Declined(fsm.NotApplied):
        def __len__(self):
            return 0

    @fsm.write
    async def charge():
        landed.append(1)
        raise Declined

    for _ in range(2):
        with pytest.raises(Declined):
            await chat().execute(charge)
    assert landed == [1, 1]


# once


async def test_once_allows_one_write_in_the_store_and_shares_its_result_only_at_home(store, tool, landed):
    book = tool(subject=lambda seat: seat, once=True, details=lambda: "private")

    async def call(conversation):
        try:
            return await fsm.Run(store=store, conversation=conversation).execute(book, "a")
        except fsm.AlreadyApplied as error:
            error.acknowledge()
            return error.result, error.effect.result, error.effect.details, "booked" in str(error)

    got = await together(*(partial(call, conversation) for conversation in ("x", "y", "z")))
    assert (got.count("booked a"), got.count((None, None, None, False))) == (1, 2)
    prune(store, time.time() + 60)
    assert [await call(conversation) for conversation in ("x", "y", "z", None)] == [*got, (None, None, None, False)]
    assert landed == ["a"]


async def test_once_makes_one_runs_parallel_calls_wait(store, landed):
    @fsm.write(subject=lambda order: order, once=True)
    async def refund(order, note):
        await anyio.sleep(0.01)
        landed.append(note)

    async def call(note):
        try:
            await refund("42", note)
        except fsm.AlreadyApplied:
            return "told"

    assert (await fsm.Run(store=store).execute(together, *(partial(call, n) for n in "abc"))).count("told") == 2
    assert len(landed) == 1


async def test_a_doubt_under_once_holds_every_run(store, landed):
    @fsm.write(subject=lambda order: order, once=True)
    async def refund(order):
        landed.append(order)
        raise OSError

    outcomes = [await stopped(fsm.Run(store=store), refund, "42", by=fsm.EffectUncertain) for _ in range(2)]
    assert landed == ["42"]
    assert "conversation=" not in str(outcomes[0])


async def test_once_in_a_time_allows_another_after_it(kept, tool, landed, monkeypatch):
    book, now = tool(subject=lambda seat: seat, once=timedelta(hours=1)), time.time
    await fsm.Run(store=kept).execute(book, "a")
    await fsm.Run(store=kept).execute(told, book, "a")
    monkeypatch.setattr(time, "time", lambda: now() + 3601)
    await fsm.Run(store=kept).execute(book, "a")
    await fsm.Run(store=kept).execute(told, book, "a")
    assert landed == ["a", "a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"once": True}, "needs a subject"),
        ({"once": "1h", "subject": str}, "once must be True, or"),
        ({"on_uncertain": "tell", "once": True, "subject": str}, "once= can't work"),
        ({"on_uncertain": "ask"}, '"stop" or "tell"'),
        ({"details": {}}, "details must be a function"),
        ({"thread": "main"}, '"caller" or "own"'),
    ],
)
def test_options_that_cannot_work_are_refused_where_they_are_written(tool, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tool(**options)


# on_uncertain="tell"


@pytest.mark.parametrize("sync", [False, True])
async def test_a_command_that_times_out_is_told_with_its_output_and_holds_nothing(chat, store, sync):
    async def shell_async(command):
        return (await fsm.run_process(command, shell=True)).stdout

    function = (lambda command: fsm.run_process_sync(command, shell=True).stdout) if sync else shell_async
    shell = fsm.write(function, timeout=1, on_uncertain="tell")
    call = partial(anyio.to_thread.run_sync, shell) if sync else shell

    async def agent():
        with pytest.raises(fsm.MayHaveHappened, match=r"(?s)timed out.*half") as caught:
            await call("echo half; sleep 60")
        return caught.value.output, await call("echo next")

    run = chat()
    assert await run.execute(agent) == ("half\n", "next\n")
    assert [step.effect_status for step in run.outcome.steps] == ["uncertain", "confirmed"]
    assert (run.outcome.uncertain, fsm.uncertain(store)) == ((), [])


async def test_a_told_writes_own_error_is_the_agents_and_a_stop_blocks_no_later_call(chat, landed):
    error = OSError()

    @fsm.write(on_uncertain="tell")
    async def edit(fails):
        landed.append(fails)
        if fails:
            raise error

    await then_stop(chat(), partial(edit, False))
    await chat().execute(together, partial(edit, False), partial(edit, False))
    with pytest.raises(OSError) as caught:
        await chat().execute(edit, True)
    assert (caught.value, landed) == (error, [False, False, False, True])


# details


@pytest.mark.parametrize("sync_details", [False, True])
@pytest.mark.parametrize("sync_write", [False, True])
async def test_details_are_read_before_the_send_and_given_to_the_lookup(chat, store, landed, sync_details, sync_write):
    count = fsm.read(lambda: len(landed))

    async def before(seat):
        return {"seat": seat, "count": count()}

    def book(seat):
        landed.append(seat)
        raise OSError

    async def book_async(seat):
        book(seat)

    details = (lambda seat: {"seat": seat, "count": count()}) if sync_details else before
    write = partial(fsm.write, book if sync_write else book_async, details=details)
    outcome = await stopped(chat(), write(), "a", by=fsm.EffectUncertain)
    assert [effect.details for effect in fsm.uncertain(store)] == [{"seat": "a", "count": 0}]
    assert len(outcome.steps) == 1
    found = write(reconcile=lambda effect: fsm.Applied(len(landed) - effect.details["count"]))
    assert (await chat().execute(found, "a"), landed) == (1, ["a"])


async def test_details_are_noted_again_after_an_approval(chat, store):
    balance, run = [1], chat()

    @fsm.write(details=lambda: balance[0], approve=True)
    async def pay():
        raise OSError

    async with running(run, pay):
        await eventually(lambda: run.waiting)
        balance[0] = 2
        run.answer(run.waiting[0].step_id, True)
    assert [effect.details for effect in fsm.uncertain(store)] == [2]


@pytest.mark.parametrize(
    ("details", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: object(), TypeError), (lambda: anyio.sleep(60), fsm.StepTimedOut)],
)
async def test_a_write_whose_details_fail_is_not_sent(chat, tool, landed, details, error):
    run = chat()
    with pytest.raises(error):
        await run.execute(tool(details=details, timeout=0.2), "a")
    assert (statuses(run.outcome), landed) == ([("book", "skipped")], [])


async def test_a_stop_interrupts_the_details(chat, tool, landed):
    run, unwound = chat(grace=60), Flag()

    async def details():
        try:
            run.cancel()
            await anyio.sleep_forever()
        finally:
            unwound.set()

    await stopped(run, tool(details=details), "a", by=fsm.RunCancelled)
    await unwound.wait()
    assert landed == []


async def test_a_doubts_hint_leads_with_the_safe_mends():
    async def refund():
        raise OSError

    first, second = (await stopped(fsm.Run(), fsm.write(refund))).hints
    assert first.index("reconcile=") < first.index("not_applied=") < first.index("on_uncertain=")
    assert "conversation=" in second and "once=" in second and "reads=" not in first + second


async def test_a_lost_result_is_replayed_though_its_entry_has_been_pruned(chat, tool, landed, store):
    book = tool()

    @fsm.read
    async def book_and_fail():
        await book(1)
        raise OSError

    async def agent():
        with pytest.raises(OSError):
            await book_and_fail()
        with store.transaction() as tx:
            tx.drop_effects([effect.idempotency_key for effect in tx.effects_of(fsm.current_run().id)])
        return await book(1)

    assert (await chat().execute(agent), landed) == ("booked 1", [1])


async def test_another_conversations_call_leaves_a_once_writes_entry_as_it_is(chat, tool, store):
    def entries():
        with store.transaction(write=False) as tx:
            return tx.effects_of("first")

    book = tool(subject=lambda seat: seat, once=True)
    await chat(id="first").execute(book, 1)
    before = entries()
    await chat(conversation="other").execute(told, book, 1)
    assert before and entries() == before


class StopsBeforeTheSend(fsm.Observer):
    def wrap(self, step, function):
        step.run.cancel()
        return function


async def test_a_write_that_was_never_sent_frees_its_scope_before_its_run_has_ended(chat, tool, landed, release):
    async def lingering():
        try:
            await book(1)
        finally:
            unwinding.set()
            await async_backend().outlast(release)

    book, first, unwinding = tool(), chat(grace=60), Flag()
    first.observe(StopsBeforeTheSend())
    async with running(first, lingering):
        await unwinding.wait()
        try:
            await chat(deadline=10).execute(book, 1)
        finally:
            release.set()
    assert landed == [1]


async def test_a_write_that_is_stopped_between_its_intent_and_its_send_leaves_no_key_behind(chat, tool, landed):
    book, first, second = tool(), chat(), chat()
    first.observe(StopsBeforeTheSend())
    await stopped(first, book, 1)
    await second.execute(book, 1)
    keys = {run.outcome.steps[0].idempotency_key for run in (first, second)}
    assert (landed, len(keys - {None})) == ([1], 2)


async def test_a_resume_is_not_left_in_doubt_by_a_write_that_a_person_settles_while_it_runs(kept):
    @fsm.write
    async def book():
        raise ConnectionError

    async def agent():
        (doubt,) = fsm.uncertain(kept)
        fsm.resolve(doubt.idempotency_key, fsm.Applied("booked"), store=kept)
        return await book()

    await stopped(fsm.Run(id="job", store=kept), book, by=fsm.EffectUncertain)
    assert await fsm.Run.resume("job", store=kept).execute(agent) == "booked"


async def test_a_write_whose_compensation_fails_is_not_advised_to_get_one(chat):
    async def unreachable(*_):
        raise ConnectionError

    outcome = await stopped(chat(), fsm.write(unreachable, compensate=unreachable), by=fsm.EffectUncertain)
    assert outcome.hints == ()


def test_sync_callers_on_two_event_loops_wait_for_each_other(landed):
    sending, answered, results = Flag(), Flag(), []

    @fsm.write(subject=lambda seat: seat, once=True)
    def book(seat, note):
        landed.append(seat)
        sending.set()
        answered.block()

    async def call(note):
        try:
            results.append(book(1, note))
        except fsm.StepError as error:
            results.append(type(error))

    def agent():
        with ThreadPoolExecutor() as pool:
            pool.submit(run.bind(anyio.run), call, "first")
            sending.block()
            second = pool.submit(run.bind(anyio.run), call, "second")
            while not second.done() and "waiting" not in [step.stages.state for step in run._attempt.steps.all]:
                time.sleep(0.002)
            wait([second], timeout=0.1)
            answered.set()

    (run := fsm.Run(store=MemoryStore())).execute_sync(agent)
    assert (landed, set(results)) == ([1], {None, fsm.AlreadyApplied})
