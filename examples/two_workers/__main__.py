"""The client. It starts a payment service and two workers, and then makes trouble for them."""

import asyncio
import os
from asyncio.subprocess import Process

from temporalio.client import Client

from agentfsm.integrations.temporal import RemoteRun
from examples.loopback import Payments
from examples.two_workers.agent import refunds
from examples.two_workers.processes import Workers


async def kill(run: RemoteRun, worker: Process) -> None:
    """The refund has landed, and its worker is killed before it hears so"""
    worker.kill()


async def shut_down(run: RemoteRun, worker: Process) -> None:
    """A worker is shut down for a deployment while it looks the order up"""
    worker.terminate()


async def cancel(run: RemoteRun, worker: Process) -> None:
    """The user presses Stop while the order is looked up"""
    await run.cancel()


SCENES = [(kill, "hang_after_landing", "refund"), (shut_down, "hang", "order"), (cancel, "hang", "order")]


async def worker_of(run: RemoteRun, workers: Workers) -> Process:
    [attempt] = (await run.handle.describe()).raw_description.pending_activities
    return next(worker for worker in workers.alive if str(worker.pid) == attempt.last_worker_identity)


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    with Payments() as service:  # It ignores keys: it would pay a repeated request twice.
        async with Workers(PAYMENTS_URL=service.url) as workers:
            for number, (trouble, fault, request) in enumerate(SCENES, 1):
                while len(workers.alive) < 2:
                    await workers.start()
                print(f"{number}. {trouble.__doc__}")
                requests, paid = len(service.keys), len(service.refunds)
                service.fail_next(fault, on=request)

                run = await refunds.start(client, f"order-{number}")
                await service.held.reached(number)
                await trouble(run, await worker_of(run, workers))
                outcome = await run.wait()

                print("   " + str(outcome).replace("\n", "\n   "))
                if outcome.state == "completed":
                    print(f"   Answer: {await run.result()}")
                print(f"   Refunds asked for: {len(service.keys) - requests}, paid: {len(service.refunds) - paid}\n")


if missing := [name for name in ("AGENTFSM_STORE", "TEMPORAL_ADDRESS") if not os.environ.get(name)]:
    raise SystemExit(f"Set {' and '.join(missing)}. docs/scaling.md says how to start the servers.")
asyncio.run(main())
