import asyncio
import contextlib
import itertools

import anyio
import httpx
import openai
import pytest

import agentfsm as fsm
from agentfsm.testing import FakeService, Hang, LostReply, TrialFailed, stop_everywhere
from examples.loopback import Call, Payments, ScriptedModel


def nothing():
    return None


def async_agent(bank, declare):
    async def refund():
        return bank.apply("refund", key=getattr(fsm.current_step(), "idempotency_key", None))

    async def think():
        return "thought"

    async def agent():
        await fsm.model(think, name="think")()
        await declare(refund, name="refund")()
        return await fsm.model(think, name="think")()

    return agent


def sync_agent(bank, declare):
    def refund():
        return bank.apply("refund", key=getattr(fsm.current_step(), "idempotency_key", None))

    def agent():
        fsm.model(nothing, name="think")()
        declare(refund, name="refund")()
        return fsm.model(lambda: "thought", name="think")()

    return agent


@pytest.fixture(params=["asyncio", "trio", "sync"])
def explore(request):
    """For each fault: how the run ended, and how many refunds landed."""

    def explore(options, kind=fsm.write, honour_keys=False, **settings):
        results = {}

        def set_up(make_agent):
            bank = FakeService(honour_keys=honour_keys)
            return bank, make_agent(bank, lambda function, name: kind(function, name=name, **options(bank)))

        def judge(trial, bank, outcome):
            results[str(trial.fault)] = outcome.state, len(bank.applied)
            assert trial.answer == ("thought" if outcome.state == "completed" else None)
            assert len(bank.applied) <= 1, "refunded twice"

        async def scenario(trial):
            bank, agent = set_up(async_agent)
            judge(trial, bank, await trial.execute(agent))

        def sync_scenario(trial):
            bank, agent = set_up(sync_agent)
            judge(trial, bank, trial.execute_sync(agent))

        if request.param == "sync":
            stop_everywhere(sync_scenario, **settings)
        else:
            stop_everywhere(scenario, backend=request.param, **settings)
        return results

    return explore


def at_the_refund(results):
    kinds, moments = ("cancel", "deadline", "lost_reply", "crash"), ("before", "during", "after")
    return {kind: [results[f"{kind} {moment} refund#1"] for moment in moments] for kind in kinds}


def test_every_fault_strikes_a_write_with_a_lookup(explore):
    results = explore(lambda bank: {"reconcile": bank.lookup, "timeout": 10})
    assert len(results) == 1 + 3 * 12
    assert at_the_refund(results) == {
        "cancel": [("cancelled", 0), ("cancelled", 1), ("cancelled", 1)],
        "deadline": [("timed_out", 0), ("timed_out", 1), ("timed_out", 1)],
        "lost_reply": [("failed", 0), ("completed", 1), ("completed", 1)],
        "crash": [("completed", 1)] * 3,
    }
    assert results["crash during think#2"] == ("completed", 1)
    assert results["lost_reply after think#1"] == ("timed_out", 0)


def test_every_fault_strikes_a_write_without_one(explore):
    uncertain = "effect_uncertain"
    assert at_the_refund(explore(lambda bank: {})) == {
        "cancel": [("cancelled", 0), (uncertain, 1), ("cancelled", 1)],
        "deadline": [("timed_out", 0), (uncertain, 1), ("timed_out", 1)],
        "lost_reply": [(uncertain, 0), (uncertain, 1), (uncertain, 1)],
        "crash": [(uncertain, 0), (uncertain, 1), ("completed", 1)],
    }


def test_an_idempotent_write_is_sent_again(explore):
    results = at_the_refund(explore(lambda bank: {"idempotent": True, "timeout": 10}, honour_keys=True))
    assert results["lost_reply"] == results["crash"] == [("completed", 1)] * 3


def test_no_limit_at_all_hangs_nothing(explore):
    results = explore(lambda bank: {}, deadline=None)
    assert (results["deadline during think#1"], results["lost_reply after think#1"]) == (
        ("timed_out", 0),
        ("failed", 0),
    )


BUGS = {
    "a write declared as a read": (fsm.read, {}, "crash during", "refunded twice"),
    "a read that is retried": (fsm.read, {"retries": 1}, "lost_reply during", "refunded twice"),
    "a key that the service ignores": (fsm.write, {"idempotent": True}, "lost_reply during", "refunded twice"),
    "a lookup that never finds": (fsm.write, {"reconcile": lambda _: fsm.NotApplied()}, "cancel during", "was applied"),
    "a lookup that always finds": (fsm.write, {"reconcile": fsm.Applied}, "lost_reply before", "never sent"),
    "too wide a not_applied": (fsm.write, {"not_applied": OSError}, "lost_reply during", "not_applied="),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_caught_and_named_and_can_be_rerun_alone(explore, bug):
    kind, options, fault, problem = BUGS[bug]
    for only in (None, f"{fault} refund#1"):
        with pytest.raises(TrialFailed, match=problem) as failure:
            explore(lambda bank: options, kind, only=only)
        assert str(failure.value).startswith(f"With {fault} refund#1:")
        assert f"only='{fault} refund#1'" in str(failure.value)


def test_a_wrong_lookup_is_caught_after_a_crash_even_if_the_service_saves_it(explore):
    options = {"reconcile": lambda _: fsm.NotApplied()}
    with pytest.raises(TrialFailed, match="sent again after it had been applied"):
        explore(lambda bank: options, honour_keys=True, only="crash during refund#1")


def test_only_runs_one_fault_and_refuses_an_unknown_one(explore):
    assert list(explore(lambda bank: {}, only="cancel after think#2")) == ["None", "cancel after think#2"]
    with pytest.raises(ValueError, match=r"The steps are \['think#1', 'refund#1', 'think#2'\]"):
        explore(lambda bank: {}, only="cancel after think#3")


def test_a_crash_keeps_the_checkpoint_and_runs_no_cleanup_or_compensation():
    happened = []

    def agent():
        run = fsm.current_run()
        happened.append(f"restored {run.restored}")
        run.on_dispose(lambda: happened.append("cleanup"))
        run.checkpoint_sync("saved")
        fsm.write(nothing, compensate=lambda effect: happened.append("undo"))()

    def scenario(trial):
        happened.clear()
        trial.execute_sync(agent)

    stop_everywhere(scenario, only="crash during nothing#1")
    assert happened == ["restored None", "restored saved", "undo", "cleanup"]


def test_an_agent_that_will_not_stop_is_named():
    forever = Hang()

    async def stubborn():
        try:
            await fsm.model(asyncio.sleep)(0)
        except BaseException:
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    return await forever()

    async def scenario(trial):
        await trial.execute(stubborn)

    with pytest.raises(TrialFailed, match="stubborn did not stop"):
        stop_everywhere(scenario, grace=0.1)
    forever.release()


def test_an_error_that_the_fault_does_not_explain_is_a_failure():
    def agent():
        with contextlib.suppress(LostReply):
            reply = fsm.model(nothing)()
        return reply

    with pytest.raises(TrialFailed, match=r"lost_reply before nothing#1:\n  UnboundLocalError"):
        stop_everywhere(lambda trial: trial.execute_sync(agent) and None)


def test_a_scenario_that_takes_other_steps_each_time_is_refused():
    names = map(str, itertools.count())
    with pytest.raises(TrialFailed, match="never came"):
        stop_everywhere(lambda trial: trial.execute_sync(fsm.model(nothing, name=next(names))))


@pytest.mark.parametrize(
    ("scenario", "options", "error", "text"),
    [
        (lambda trial: trial.execute_sync(nothing), {}, ValueError, "ran no step"),
        (lambda trial: None, {"deadline": -1}, ValueError, "deadline"),
        (lambda trial: trial.execute(nothing), {}, TrialFailed, "async def"),
        (lambda trial: pytest.fail("no"), {}, TrialFailed, "With no fault"),
        (Hang(), {"backend": "curio"}, LookupError, "curio"),
    ],
)
def test_misuse_is_explained(scenario, options, error, text):
    with pytest.raises(error, match=text):
        stop_everywhere(scenario, **options)


def test_a_scenario_may_try_again_in_the_same_conversation(anyio_backend):
    async def scenario(trial):
        bank = FakeService()
        agent = async_agent(bank, lambda function, name: fsm.write(function, name=name, reconcile=bank.lookup))
        if (await trial.execute(agent)).state != "completed":
            await trial.execute(agent)
        assert bank.applied == ["refund"]

    trials = stop_everywhere(scenario, conversation="chat", backend=anyio_backend)
    assert sum(len(trial.outcomes) == 2 for trial in trials) > 18


def test_parallel_nested_and_child_steps_are_all_struck(anyio_backend):
    async def scenario(trial):
        bank = FakeService()

        @fsm.write(subject=lambda order: order, reconcile=bank.lookup)
        async def refund(order):
            await anyio.lowlevel.checkpoint()
            return bank.apply(order, key=fsm.current_step().idempotency_key)

        @fsm.read
        async def delegate():
            return await fsm.Run().execute(refund, "c")

        async def agent():
            await fsm.model(anyio.sleep)(0)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(refund, "a")
                tasks.start_soon(refund, "b")
            await delegate()

        outcome = await trial.execute(agent)
        assert len(set(bank.applied)) == len(bank.applied)
        assert outcome.state != "completed" or len(bank.applied) == 3

    steps = {trial.fault.step for trial in stop_everywhere(scenario, backend=anyio_backend)[1:]}
    assert steps == {"sleep#1", "refund#1", "refund#2", "delegate#1", "refund#3"}


def test_real_clients_and_a_stream_that_is_struck_halfway():
    def script(history):
        return "It has been refunded." if history[-1].role == "tool" else Call("refund")

    with ScriptedModel(script) as model, Payments() as payments:
        client = openai.AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        ask = fsm.model(client.chat.completions.create)

        @fsm.write
        async def refund():
            async with httpx.AsyncClient(verify=False) as http:
                return (await http.post(f"{payments.url}/refunds", json={"order_id": "42", "cents": 5})).text

        async def agent():
            messages = [{"role": "user", "content": "Refund me."}]
            message = (await ask(model="m", messages=messages)).choices[0].message
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": await refund()}]
            return [chunk async for chunk in await ask(model="m", messages=messages, stream=True)]

        async def scenario(trial):
            payments.refunds.clear()
            await trial.execute(agent)
            assert len(payments.refunds) <= 1

        outcomes = {str(trial.fault): trial.outcomes[0] for trial in stop_everywhere(scenario)}
    cut = outcomes["cancel during create#2"].steps[-1]
    assert (cut.status, cut.incomplete, cut.text) == ("cancelled", True, "It")
    assert outcomes["crash during create#2"].state == "completed"


def test_writes_are_approved_and_other_questions_need_an_answer(explore):
    assert explore(lambda bank: {"approve": True})["None"] == ("completed", 1)

    def scenario(trial):
        trial.execute_sync(fsm.read(lambda: fsm.current_step().wait_for_answer_sync("Which order?"), name="ask"))
        assert trial.fault or trial.answer == "Which order? 42"

    stop_everywhere(scenario, answer=lambda question: f"{question.content} 42")
    with pytest.raises(TrialFailed, match="ask awaits an answer"):
        stop_everywhere(scenario)


@pytest.mark.parametrize("make_agent", [async_agent, sync_agent])
def test_a_bug_inside_a_write_is_not_taken_for_a_lost_reply(make_agent):
    async def scenario(trial):
        await trial.execute(make_agent(None, fsm.write))

    with pytest.raises(TrialFailed, match=r"With no fault:\s+AttributeError: .* no attribute 'apply'"):
        stop_everywhere(scenario)


@pytest.mark.parametrize("checkpoint_first", [False, True])
def test_a_checkpoint_that_comes_before_its_write_is_found(checkpoint_first):
    def scenario(trial):
        bank = FakeService()
        refund = fsm.write(lambda: bank.apply("42", key=fsm.current_step().idempotency_key), reconcile=bank.lookup)

        def agent():
            run = fsm.current_run()
            actions = [refund, lambda: run.checkpoint_sync("paid")]
            for action in [] if run.restored else actions[:: -1 if checkpoint_first else 1]:
                action()

        assert trial.execute_sync(agent).state != "completed" or bank.applied == ["42"]

    with pytest.raises(TrialFailed) if checkpoint_first else contextlib.nullcontext():
        stop_everywhere(scenario, only="crash after checkpoint#1")


def test_a_move_that_comes_before_its_write_is_found_and_every_attempt_is_listed():
    table = fsm.Definition(states=["open", "paid"], initial="open", final="paid", rows=[fsm.Row("pay", "open", "paid")])

    def scenario(trial):
        bank = FakeService()

        def agent():
            run = fsm.current_run()
            fsm.model(nothing, name="think")()
            if run.phase == "open":
                run.fire("pay")
                fsm.write(bank.apply)("42")

        assert trial.execute_sync(agent).state != "completed" or bank.applied, "no refund"

    with pytest.raises(TrialFailed) as failure:
        stop_everywhere(scenario, phases=table, only="crash after move pay#1")
    assert str(failure.value).splitlines()[-6:-1] == [
        "  Attempt 1: crashed, in the phase paid",
        "    think succeeded",
        "    apply skipped",
        "  Attempt 2: completed, in the phase paid",
        "    think succeeded",
    ]


@pytest.mark.parametrize(
    ("lookup", "message"), [(lambda effect: effect.key, "AttributeError"), (lambda effect: True, "returned a bool")]
)
def test_a_broken_lookup_is_found(explore, lookup, message):
    with pytest.raises(TrialFailed, match=f"(?s){message}.*the lookup of refund"):
        explore(lambda bank: {"reconcile": lookup, "timeout": 10})
