"""`stop_everywhere` finds a write that was declared as a read.

    python -m examples.misdeclared_tool

`get_voucher` sounds like a lookup, so it was given `fsm.read` and retries. But the service behind it issues a new
voucher each time. Every ordinary test passes, since nothing goes wrong until a reply is lost or a process dies.
"""

from collections.abc import Awaitable, Callable
from functools import partial

import agentfsm as fsm
from agentfsm.testing import FakeService, Trial, TrialFailed, stop_everywhere

Tool = Callable[[str], Awaitable[str]]


@fsm.model
async def ask(prompt: str) -> str:  # A scripted model.
    return f"Sorry about the delay. {prompt}"


async def apologise(get_voucher: Tool, customer: str) -> str:
    await ask("The order is late.")
    return await ask(f"Your voucher is {await get_voucher(customer)}.")


def as_a_read(vouchers: FakeService) -> Tool:
    @fsm.read(timeout=5, retries=2)
    async def get_voucher(customer: str) -> str:
        return f"SORRY-{vouchers.apply(customer)['id']}"

    return get_voucher


def as_a_write(vouchers: FakeService) -> Tool:
    @fsm.write(timeout=5, subject=lambda customer: customer, idempotent=True)
    async def get_voucher(customer: str) -> str:
        return f"SORRY-{vouchers.apply(customer, key=fsm.current_step().idempotency_key)['id']}"

    return get_voucher


async def at_most_one_voucher(declare: Callable[[FakeService], Tool], trial: Trial) -> None:
    vouchers = FakeService(honour_keys=True)
    await trial.execute(apologise, declare(vouchers), "customer-7")
    assert len(vouchers.applied) <= 1, f"{len(vouchers.applied)} vouchers were issued"


def main() -> None:
    for declare in (as_a_read, as_a_write):
        print(f"get_voucher {declare.__name__.replace('_', ' ')}")
        try:
            print(f"All {len(stop_everywhere(partial(at_most_one_voucher, declare)))} trials passed.")
        except TrialFailed as failure:
            print(failure, end="\n\n")


if __name__ == "__main__":
    main()
