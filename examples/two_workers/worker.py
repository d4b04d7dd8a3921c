"""One worker. Start as many as you like, anywhere, with the same AGENTFSM_STORE, TEMPORAL_ADDRESS and PAYMENTS_URL."""

import asyncio
import os
import signal

from temporalio.client import Client

import agentfsm as fsm
from examples.two_workers.agent import refunds


async def main() -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], identity=str(os.getpid()))
    with fsm.open_store(os.environ["AGENTFSM_STORE"]) as store:
        async with refunds.worker(client, store):  # Leaving this block hands its runs to the other workers.
            print("ready", flush=True)
            await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
