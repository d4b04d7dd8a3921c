"""One process owns a run at a time, and any other can cancel it."""

import os
import signal
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest

import agentfsm as fsm
from tests.recovery.shop import ANSWER, all_at_once


def check_race(shop, crashed):
    first = shop.start_held()
    first.kill() if crashed else fsm.cancel("job", store=shop.store, resumable=True)
    first.wait(60)
    shop.payments.fail_next("hang_before_landing", on="order", times=2)

    with ThreadPoolExecutor() as pool:
        endings = [pool.submit(shop.start(resume=True).ending) for _ in range(2)]
        [loser], [winner] = wait(endings, return_when=FIRST_COMPLETED)
        shop.payments.held.wait(2)
        shop.payments.release()

    assert loser.result().error == "OwnerAlive"
    assert winner.result().answer == ANSWER
    assert shop.payments.calls == {"order": 2, "refund": 1}
    assert (shop.stored("run").state, shop.stored("run").attempt) == ("completed", 2)


def test_of_two_processes_that_resume_at_once_one_runs(tmp_path):
    all_at_once(tmp_path, check_race, [(False,), (True,)])


def check_pause(shop, point):
    paused = shop.start(pause_at=point)
    assert os.WIFSTOPPED(os.waitpid(paused.pid, os.WUNTRACED)[1])
    assert shop.start(resume=True).ending().answer == ANSWER
    before = shop.payments.calls.copy(), shop.stored("run"), shop.stored("journal"), shop.stored("effects_of")

    paused.send_signal(signal.SIGCONT)
    ending = paused.ending()

    assert (ending.stop_reason, ending.stored, ending.resumable) == ("owner_lost", False, False)
    assert (shop.payments.calls, shop.stored("run"), shop.stored("journal"), shop.stored("effects_of")) == before
    assert len(shop.payments.refunds) == 1


def test_a_paused_owner_that_has_lost_its_lease_starts_nothing(tmp_path):
    points = ("before the read", "before the intent", "after the intent", "before the result is stored")
    all_at_once(tmp_path, check_pause, [(point,) for point in points])


def test_a_live_owner_is_not_disturbed_by_a_resume_or_a_run_with_its_id(shop):
    owner = shop.start_held()
    rivals = [shop.start(resume=True), shop.start()]
    assert [rival.ending().error for rival in rivals] == ["OwnerAlive", "RunExists"]
    shop.payments.release()
    assert owner.ending().answer == ANSWER
    assert shop.payments.calls == {"order": 1, "refund": 1}


@pytest.mark.parametrize("resumable", [False, True])
def test_a_cancel_by_id_reaches_a_step_in_another_process(shop, resumable):
    worker = shop.start_held()
    fsm.cancel("job", store=shop.store, resumable=resumable)
    ending = worker.ending()
    assert (ending.error, ending.resumable) == ("RunCancelled", resumable)
    assert shop.payments.calls == {"order": 1}

    resumed = shop.start(resume=True).ending()
    assert (resumed.error, resumed.turns) == (("NoneType", 2) if resumable else ("NotResumable", None))
    assert len(shop.payments.refunds) == resumable


def test_a_cancel_that_is_sent_before_the_start_lets_no_step_run(shop):
    fsm.cancel("job", store=shop.store)
    ending = shop.start().ending()
    assert (ending.state, ending.turns, ending.stored) == ("cancelled", 0, True)
    assert not shop.payments.calls


def test_a_cancel_that_a_dead_owner_never_saw_rules_out_a_resume(shop):
    shop.start(die_at="before the intent").wait(60)
    fsm.cancel("job", store=shop.store)
    with pytest.raises(fsm.NotResumable, match="for good"):
        fsm.Run.resume("job", store=shop.store)
