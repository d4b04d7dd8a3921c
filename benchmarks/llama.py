"""A real model: a stop must end its generation on llama.cpp's server, sync and async, streamed or not.

It takes the path of a GGUF file, and needs `llama-server` on the PATH or in .tools.
"""

import asyncio
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median

from openai import AsyncOpenAI, OpenAI

import agentfsm as fsm
from benchmarks.measure import table
from tests.servers import free_port, program

TOKENS = 4000
"""Enough to keep one core busy for a minute or more."""
STOP_AFTER = 1.5
PATIENCE = 20
REPEATS = 5
EVENTS = {"server is listening": "ready", "processing task": "generating", "stop processing": "idle"}
STORY = {
    "model": "any",
    "messages": [{"role": "user", "content": "Tell me a long story."}],
    "max_tokens": TOKENS,
    "extra_body": {"ignore_eos": True},
}


class Server:
    """It is watched through its log. To poll it would keep it from noticing a closed connection."""

    def __init__(self, url, log):
        self.url, self.events = url, queue.Queue()
        threading.Thread(target=self._read, args=(log,), daemon=True).start()

    def _read(self, log):
        for line in log:
            for text, event in EVENTS.items():
                if text in line:
                    self.events.put(event)

    def becomes(self, expected):
        with suppress(queue.Empty):
            if self.events.get(timeout=PATIENCE) == expected:
                return
        sys.exit(f"The server was not {expected} within {PATIENCE} s.")


@contextmanager
def serving(model):
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --parallel 1 --threads 1 --ctx-size {2 * TOKENS}".split()
    command = [program("llama-server"), "--model", model, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            (server := Server(f"http://127.0.0.1:{port}", process.stdout)).becomes("ready")
            yield server
        finally:
            process.kill()


@contextmanager
def sync_agent(run, url, stream):
    def agent():
        reply = fsm.model(client.chat.completions.create)(**STORY, stream=stream)
        return list(reply) if stream else reply

    with OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        yield lambda: run.execute_sync(agent)


@contextmanager
def async_agent(run, url, stream):
    async def agent():
        reply = await fsm.model(client.chat.completions.create)(**STORY, stream=stream)
        return [chunk async for chunk in reply] if stream else reply

    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    with asyncio.Runner() as loop:
        yield lambda: loop.run(run.execute(agent))
        loop.run(client.close())


def stopped(server, agent, stream):
    """Seconds until the caller has control and until the server is idle. The client stays open meanwhile."""

    def press_stop():
        server.becomes("generating")
        time.sleep(STOP_AFTER)
        asked = time.monotonic()
        run.cancel()
        server.becomes("idle")
        return asked, time.monotonic() - asked

    run = fsm.Run(deadline=2 * PATIENCE)
    with agent(run, server.url, stream) as execute, ThreadPoolExecutor() as user:
        pressing = user.submit(press_stop)
        with suppress(fsm.RunCancelled):
            execute()
        returned = time.monotonic()
        asked, to_idle = pressing.result()
        time.sleep(1)  # The client would retry within this time.
        assert server.events.empty(), "The request was sent again."
    assert run.state == "cancelled" and not run.outcome.still_running, run.outcome
    return returned - asked, to_idle


def row(server, title, agent, stream):
    columns = zip(*(stopped(server, agent, stream) for _ in range(REPEATS)), strict=True)
    return [f"{title}, streamed" if stream else title, *(f"{median(c):.2f} ({max(c):.2f})" for c in columns)]


def main():
    if len(sys.argv) != 2:
        sys.exit("Give the path of a model in GGUF.")
    with serving(sys.argv[1]) as server:
        agents = {"async": async_agent, "sync": sync_agent}
        rows = [row(server, title, agent, stream) for title, agent in agents.items() for stream in (False, True)]
    table([f"seconds: median (worst) of {REPEATS}", "until the caller has control", "until the server is idle"], rows)
