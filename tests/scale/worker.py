"""A worker process: python -m tests.scale.worker TEMPORAL STORE QUEUE. SIGTERM shuts it down."""

import asyncio
import logging
import os
import signal
import sys

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import ActivityInboundInterceptor, Interceptor

import agentfsm as fsm
from agentfsm.integrations.temporal import TemporalAgent
from tests.scale.agents import refunder


class DiesBeforeReporting(Interceptor, ActivityInboundInterceptor):
    def __init__(self, next=None):
        self.next = next

    def intercept_activity(self, next):
        return DiesBeforeReporting(next)

    async def execute_activity(self, input):
        await self.next.execute_activity(input)
        assert activity.info().activity_type == "agentfsm.attempt"
        os.kill(os.getpid(), signal.SIGKILL)


async def main(address, url, queue):
    logging.basicConfig(level=logging.INFO)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    agent = TemporalAgent(
        refunder, task_queue=queue, grace=float(os.environ.get("GRACE", 5)), max_turns=5, pause_after=0
    )
    interceptors = [DiesBeforeReporting()] if "DIE_BEFORE_REPORTING" in os.environ else []
    with fsm.open_store(url) as store:
        async with agent.worker(await Client.connect(address), store, interceptors=interceptors):
            print("ready", flush=True)
            await stop.wait()


asyncio.run(main(*sys.argv[1:]))
