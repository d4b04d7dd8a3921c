"""Wrote the two dumps beside this file: `python -m tests.store.format_1.write`, in a checkout of version 0.1.0."""

import multiprocessing
import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import agentfsm as fsm
from tests.servers import Postgres
from tests.store.format_1 import shop


def play(location):
    store = fsm.open_store(location)

    def run(name, agent, *args, **options):
        with suppress(fsm.RunStopped, fsm.NotApplied):
            fsm.Run(id=name, store=store, **{"conversation": name, **options}).execute_sync(agent, *args)

    shop.FAULTS |= dict.fromkeys(("doubted", "reviewed", "ruled out"), shop.lose_the_reply)
    shop.FAULTS |= {"unheard": lambda: fsm.current_run().cancel(), "killed": shop.die}
    run("completed", shop.refund_all, ["a", "b"])
    run("reviewed", shop.refund, "reviewed")
    fsm.resolve(shop.sent[-1][1], fsm.Applied("seen on the statement"), store, by="reviewer")
    run("doubted", shop.refund, "doubted")
    run("ruled out", shop.refund_with_lookup, "ruled out")
    run("unheard", shop.refund, "unheard")
    run("stopped", shop.refund_all, ["a", "b", "c", "d"], max_turns=3)
    run("twice", shop.refund_all, ["a", "a", "a", "d"], max_turns=3)
    run("method", shop.refund_all, ["a", "b", "c", "d"], shop.Till("front").refund, max_turns=3, conversation=None)
    fsm.cancel("not begun", store=store)
    run("killed", shop.refund_all, ["a", "b", "killed", "d"])


def fill(location):
    player = multiprocessing.Process(target=play, args=[location])
    player.start()
    player.join()
    assert player.exitcode == 0


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        fill(f"{folder}/runs.db")
        with closing(sqlite3.connect(f"{folder}/runs.db")) as connection:
            (here / "sqlite.sql").write_text("".join(f"{line}\n" for line in connection.iterdump()))
    with Postgres() as server:
        fill(server.url())
        dump = subprocess.check_output([server.bin / "pg_dump", "--inserts", "--no-owner", server.url()], text=True)
        (here / "postgres.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|SET .*|)\n", "", dump))
