import io
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from unittest.mock import MagicMock

import anthropic
import anyio
import openai
import pytest

import agentfsm as fsm
from examples.loopback import Reply, ScriptedModel
from tests.runtime.kit import Flag, Stopwatch, echo, running, statuses, stopped, stubborn, think

REQUEST = {"model": "scripted", "messages": [{"role": "user", "content": "hello"}]}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def options(server, path=""):
    return {"base_url": server.url + path, "api_key": "none", "max_retries": 0}


async def chat(server, got, **limits):
    async with openai.AsyncOpenAI(**options(server, "/v1")) as client:
        stream = await fsm.model(client.chat.completions.create, **limits)(**REQUEST, **WITH_USAGE)
        assert isinstance(stream, openai.AsyncStream)
        assert stream.response.status_code == 200
        async for chunk in stream:
            got(chunk.choices and chunk.choices[0].delta.content)


async def responses(server, got, **limits):
    async with openai.AsyncOpenAI(**options(server, "/v1")) as client:
        create = fsm.model(client.responses.create, **limits)
        async with await create(model="scripted", input="hello", stream=True) as stream:
            async for event in stream:
                got(event.type == "response.output_text.delta" and event.delta)


async def messages(server, got, **limits):
    async with anthropic.AsyncAnthropic(**options(server)) as client:
        async with fsm.model(client.messages.stream, **limits)(**REQUEST, max_tokens=9) as stream:
            async for text in stream.text_stream:
                got(text)
            assert (await stream.get_final_message()).role == "assistant"
        assert (await stream.get_final_message()).usage.output_tokens == 5


def chat_sync(server, got, **limits):
    with openai.OpenAI(**options(server, "/v1")) as client:
        for chunk in fsm.model(client.chat.completions.create, **limits)(**REQUEST, **WITH_USAGE):
            got(chunk.choices and chunk.choices[0].delta.content)


def messages_sync(server, got, **limits):
    with anthropic.Anthropic(**options(server)) as client:
        with fsm.model(client.messages.stream, **limits)(**REQUEST, max_tokens=9) as stream:
            for text in stream.text_stream:
                got(text)
        assert stream.get_final_message().role == "assistant"


ASYNC = [chat, responses, messages]
ALL = [*ASYNC, chat_sync, messages_sync]
# The SDKs leave their inner generators to the collector, which trio remarks on.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.mark.parametrize("agent", ALL)
async def test_an_sdk_stream_is_one_step_with_its_text_and_usage(agent):
    run, pieces, states = fsm.Run(), [], set()

    def got(text):
        pieces.append(text or "")
        states.add(run.state)

    with ScriptedModel(["one two three"]) as server:
        await run.execute(agent, server, got)
    (step,) = run.outcome.steps
    assert ("".join(pieces), states) == ("one two three", {"calling_model"})
    assert (step.status, step.text, step.incomplete) == ("succeeded", "one two three", False)
    assert run.outcome.usage.total_tokens == 15


@pytest.mark.parametrize("agent", ALL)
async def test_a_cancel_in_a_silent_stream_keeps_the_partial_text(agent):
    run, spoke = fsm.Run(grace=0.5), Flag()
    with ScriptedModel([Reply("one two", stall="text")]) as server:
        async with running(run, agent, server, lambda text: text and spoke.set()):
            await spoke.wait()
            watch = Stopwatch()
            run.cancel()
        assert watch.within(0.5)
        if agent in ASYNC:
            await server.hung_up.reached()
    (step,) = run.outcome.steps
    assert (step.status, step.text.strip(), step.incomplete) == ("cancelled", "one", True)
    assert run.outcome.usage.total_tokens is None


@pytest.mark.parametrize("agent", ASYNC)
async def test_a_stop_before_the_first_chunk_gives_a_cancelled_step(agent):
    run = fsm.Run()
    with ScriptedModel([Reply("one", stall="before")]) as server:
        async with running(run, agent, server, print):
            await server.held.reached()
            run.cancel()
        await server.hung_up.reached()
    assert ([step.status for step in run.outcome.steps], run.outcome.still_running) == (["cancelled"], ())


@pytest.mark.parametrize("agent", ALL)
@pytest.mark.parametrize(("limit", "stall"), [("first_chunk", "before"), ("idle", "text")])
async def test_a_limit_names_itself(agent, limit, stall):
    run = fsm.Run()
    with ScriptedModel([Reply("one two", stall=stall)]) as server, pytest.raises(fsm.StepTimedOut) as caught:
        await run.execute(agent, server, bool, **{limit: 0.2})
    assert (caught.value.limit, run.outcome.steps[0].status) == (limit, "timed_out")


async def test_the_consumers_time_does_not_count_against_the_limits():
    async def words():
        yield "a"
        yield "b"

    async def agent():
        stream = fsm.model(lambda: words(), first_chunk=0.3, idle=0.3)()
        await anyio.sleep(0.35)
        async for _ in stream:
            await fsm.read(anyio.sleep)(0.35)

    run = fsm.Run()
    await run.execute(agent)
    assert (run.outcome.steps[0].text, run.outcome.steps[0].incomplete) == ("ab", False)


async def test_no_chunk_is_delivered_after_a_hard_stop():
    run, got, release = fsm.Run(grace=0.3), [], Flag()

    @fsm.model
    async def unstoppable():
        while not release.done:
            try:
                yield "x"
            except GeneratorExit:
                await stubborn(release)

    async def agent():
        async with aclosing(unstoppable()) as stream:
            async for chunk in stream:
                got.append(chunk)
                if len(got) == 3:
                    run.cancel()

    watch = Stopwatch()
    try:
        outcome = await stopped(run, agent, by=fsm.RunCancelled)
        assert watch.within(0.3)
    finally:
        release.set()
    assert (len(got), outcome.steps[0].text, outcome.still_running) == (3, "xxx", ("unstoppable",))


async def test_a_graceful_stop_lets_the_stream_finish():
    run, got = fsm.Run(), []

    @fsm.model
    def words():
        yield from "abc"

    def agent():
        for word in words():
            run.stop()
            got.append(word)

    await run.execute(agent)
    assert (got, run.outcome.steps[0].incomplete) == (["a", "b", "c"], False)


async def test_a_consumer_that_is_refused_does_not_wait_for_its_own_stream():
    @fsm.model
    async def words():
        yield "a"
        yield "b"

    async def agent():
        async with aclosing(words()) as stream:
            async for _ in stream:
                await think()

    watch = Stopwatch()
    await stopped(fsm.Run(max_turns=1, grace=60), agent, by=fsm.MaxTurnsExceeded)
    assert watch.within(1)


@pytest.mark.parametrize(("leave", "status"), [(lambda stream: stream.close(), "succeeded"), (id, "cancelled")])
async def test_a_stream_that_is_closed_or_dropped_ends_its_step(leave, status):
    closed = Flag()

    def numbers():
        try:
            yield from range(5)
        finally:
            closed.set()

    def agent():
        stream = fsm.read(lambda: numbers(), name="numbers")()
        next(stream)
        leave(stream)
        del stream
        closed.block()

    run = fsm.Run()
    await run.execute(agent)
    assert (statuses(run.outcome), run.outcome.steps[0].incomplete) == ([("numbers", status)], True)


@pytest.mark.parametrize("value", [io.BytesIO(b"data"), MagicMock()], ids=["buffer", "mock"])
async def test_what_only_looks_like_a_stream_is_a_result(value):
    run = fsm.Run()
    assert await run.execute(think, value) is value
    assert statuses(run.outcome) == [("think", "succeeded")]


async def test_a_stream_that_is_left_for_after_the_run_names_the_mend():
    async def words():
        yield await think()

    with pytest.raises(TypeError, match="Execute a function that reads it"):
        await fsm.Run().execute(words)
    stream = await fsm.Run().execute(fsm.model(lambda: iter("ab")))
    with pytest.raises(fsm.NoActiveRun, match="Read it inside the agent"):
        next(stream)


async def test_a_generator_keeps_send_throw_and_return():
    @fsm.read
    def dialogue():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return "returned"

    def agent():
        stream = dialogue()
        got = [next(stream), stream.send("sent"), stream.throw(KeyError())]
        with pytest.raises(StopIteration) as end:
            next(stream)
        return [*got, end.value.value]

    assert await fsm.Run().execute(agent) == ["first", "sent", "caught", "returned"]


async def test_an_error_in_a_stream_reaches_the_consumer():
    @fsm.model
    async def broken():
        yield "so far"
        raise ConnectionError

    async def agent():
        return [chunk async for chunk in broken()]

    run = fsm.Run()
    with pytest.raises(ConnectionError):
        await run.execute(agent)
    assert (statuses(run.outcome), run.outcome.steps[0].text) == ([("broken", "failed")], "so far")


async def test_a_stream_with_a_cancel_scope_inside_stays_in_one_task():
    @fsm.read
    @asynccontextmanager
    async def session():
        async with anyio.create_task_group():
            yield "inside"

    async def agent():
        async with session() as value:
            return await echo(value)

    run = fsm.Run()
    assert await run.execute(agent) == "inside"
    assert statuses(run.outcome) == [("session", "succeeded"), ("echo", "succeeded")]


@pytest.mark.parametrize(("error", "status"), [(None, "confirmed"), (KeyError, "uncertain")])
async def test_a_write_that_is_a_context_manager_ends_on_exit(error, status):
    @fsm.write
    @contextmanager
    def transaction():
        yield

    def agent():
        with transaction():
            assert run.state == "running_tools"
            if error:
                raise error

    run = fsm.Run()
    async with running(run, agent):
        pass
    assert run.outcome.steps[0].effect_status == status


async def test_a_write_that_is_left_half_streamed_is_uncertain():
    @fsm.write
    async def upload():
        yield "50%"
        yield "100%"

    async def agent():
        async with aclosing(upload()) as progress:
            await anext(progress)

    await stopped(fsm.Run(), agent, by=fsm.EffectUncertain)


@pytest.mark.parametrize("kind", [fsm.model, fsm.read])
async def test_the_consumers_own_error_leaves_a_with_block_unchanged(kind):
    @kind
    @contextmanager
    def opened():
        yield iter("ab")

    @kind
    @asynccontextmanager
    async def opened_async():
        yield "ab"

    def sync_agent():
        with pytest.raises(KeyError), opened() as stream:
            raise KeyError(next(stream))

    async def agent():
        with pytest.raises(KeyError):
            async with opened_async():
                raise KeyError

    for each in (sync_agent, agent):
        run = fsm.Run()
        await run.execute(each)
        assert (run.state, run.outcome.steps[0].status) == ("completed", "cancelled")


async def final_completion(server, **limits):
    async with (
        openai.AsyncOpenAI(**options(server, "/v1")) as client,
        fsm.model(client.chat.completions.stream, **limits)(**REQUEST) as stream,
    ):
        return (await stream.get_final_completion()).choices[0].message.content


def final_text(server, **limits):
    with (
        anthropic.Anthropic(**options(server)) as client,
        fsm.model(client.messages.stream, **limits)(**REQUEST, max_tokens=9) as stream,
    ):
        return stream.get_final_text()


@pytest.mark.parametrize("agent", [final_completion, final_text])
async def test_a_stream_that_its_own_method_drains_keeps_its_limits_and_its_text(agent):
    whole, silent = fsm.Run(), fsm.Run(deadline=30)
    with ScriptedModel(["one two", Reply("one two", stall="text")]) as server:
        assert await whole.execute(agent, server) == whole.outcome.steps[0].text == "one two"
        with pytest.raises(fsm.StepTimedOut, match="idle"):
            await silent.execute(agent, server, idle=0.5)
    assert silent.outcome.steps[0].text.strip() == "one"


async def test_a_stream_that_is_dropped_before_its_usage_does_not_slip_past_a_budget():
    ask = fsm.model(lambda: iter(["answer", {"usage": {"input_tokens": 9, "output_tokens": 9}}]))

    def agent():
        while True:
            next(ask())

    with pytest.raises(fsm.UncountedUsage, match="to its end"):
        await fsm.Run(budget=fsm.Budget(tokens=40), max_turns=None, deadline=10).execute(agent)


async def test_an_error_that_drops_a_stream_is_not_replaced_by_the_budgets():
    def agent():
        try:
            for _ in fsm.model(lambda: iter("ab"))():
                raise KeyError
        finally:
            closed.block()

    class Watch(fsm.Observer):
        def recorded(self, record, step):
            if record.trigger == "step_ended":
                closed.set()

    run, closed = fsm.Run(budget=fsm.Budget(tokens=40)), Flag()
    run.observe(Watch())
    with pytest.raises(KeyError):
        await run.execute(agent)


async def test_the_wrong_kind_of_loop_is_an_error_and_no_wait():
    async def words():
        yield "a"

    async def opened():
        return words()

    async def agent():
        with pytest.raises(TypeError, match="`async for`"):
            list(await fsm.model(opened)())

    await fsm.Run().execute(agent)


@pytest.mark.parametrize("when", ["between chunks", "in a chunk"])
async def test_a_write_stream_that_nobody_may_read_is_not_waited_for(when):
    run = fsm.Run(grace=60)

    @fsm.write
    async def upload():
        if when == "in a chunk":
            run.cancel()
        yield "part"
        yield "rest"

    async def agent():
        async with aclosing(upload()) as parts:
            async for _ in parts:
                run.cancel()

    watch = Stopwatch()
    await stopped(run, agent, by=fsm.EffectUncertain)
    assert watch.within(2)


class Reader:
    """A stream that can be closed before its `with` block is left."""

    def __init__(self, *chunks):
        self.chunks, self.calls = iter(chunks), []

    def __next__(self):
        return next(self.chunks)

    def __iter__(self):
        return self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.calls.append("exit")

    def close(self):
        self.calls.append("close")


def test_chunks_are_the_streams_own_objects_and_closing_it_does_not_skip_its_exit():
    reader = Reader(chunk := Reply("one"))

    def agent():
        with fsm.model(lambda: reader)() as stream:
            first = next(stream)
            stream.close()
        return first

    assert fsm.Run().execute_sync(agent) is chunk
    assert reader.calls == ["close", "exit"]


def test_a_tools_stream_has_no_usage_whatever_its_rows_hold():
    @fsm.read
    def invoices():
        yield {"usage": {"input_tokens": 5, "output_tokens": 5}}

    (run := fsm.Run()).execute_sync(lambda: list(invoices()))
    assert (run.outcome.steps[0].usage, run.outcome.steps[0].text) == (None, "")


async def test_what_a_tools_context_manager_gives_is_the_object_itself():
    class Session:
        pass

    @fsm.read
    @asynccontextmanager
    async def connect():
        yield session

    async def agent():
        await think()
        async with connect() as entered:
            return entered

    session = Session()
    assert await fsm.Run().execute(agent) is session


class Chunks:
    Chunk = str

    def __init__(self):
        self.closes = 0

    def __iter__(self):
        return self

    def __next__(self):
        return "word"

    def close(self):
        self.closes += 1


def test_a_class_that_a_stream_has_is_that_class():
    def agent():
        with closing(fsm.model(Chunks)()) as stream:
            return stream.Chunk

    assert fsm.Run().execute_sync(agent) is str


def test_a_stream_that_its_own_thread_has_closed_is_not_closed_again_by_its_consumer():
    def agent():
        with closing(fsm.model(lambda: chunks)()) as stream:
            next(stream)
            stream.close()

    chunks = Chunks()
    fsm.Run().execute_sync(agent)
    assert chunks.closes == 1


async def test_a_foreign_thread_that_reads_a_stream_while_its_run_stops_is_refused(release):
    streams, opened = [], Flag()

    async def agent():
        streams.append(fsm.model(lambda: Chunks(), thread="caller")())
        opened.set()
        await stubborn(release)

    def read():
        with pytest.raises(fsm.Refused):
            next(streams[0])

    run = fsm.Run(grace=30)
    async with running(run, agent):
        await opened.wait()
        run.cancel()
        try:
            await anyio.to_thread.run_sync(read)
        finally:
            release.set()


async def test_a_write_may_leave_its_block_in_good_order_after_a_stop():
    log = []

    @fsm.write
    @asynccontextmanager
    async def transaction():
        yield
        log.append("committed")

    async def agent():
        async with transaction():
            fsm.current_run().cancel()

    outcome = await stopped(fsm.Run(), agent, by=fsm.RunCancelled)
    assert (log, statuses(outcome)) == (["committed"], [("transaction", "succeeded")])
