import os
import select
import signal
import sys

import anyio
import pytest

import agentfsm as fsm
from agentfsm.concurrency.commands import OUTPUT_LIMIT
from tests.runtime.kit import Stopwatch, running, statuses

# The grandchild ignores SIGTERM, and holds both stdout and the line by which the test knows that it lives.
FAMILY = "exec 3>line; (trap '' TERM; echo $$ >&3; sleep 600) & {}"


class Line:
    """A named pipe, which reads as ended once every process that had it open is dead."""

    def __init__(self, folder):
        os.mkfifo(folder / "line")
        self._end = os.open(folder / "line", os.O_RDONLY | os.O_NONBLOCK)

    async def leader(self):
        await anyio.wait_readable(self._end)
        return int(os.read(self._end, 100))

    def is_dead(self):
        return bool(select.select([self._end], [], [], 20)[0]) and os.read(self._end, 100) == b""


@pytest.fixture
def line(tmp_path):
    line = Line(tmp_path)
    yield line
    os.close(line._end)


@pytest.fixture(params=["async", "sync"])
def shell(request, tmp_path):
    async def shell(script, **options):
        return await fsm.run_process(script, shell=True, cwd=tmp_path, **options)

    def shell_sync(script, **options):
        return fsm.run_process_sync(script, shell=True, cwd=tmp_path, **options)

    return shell if request.param == "async" else shell_sync


async def test_it_gives_the_exit_code_and_the_output(shell):
    text = "é" * 200_000
    done = await fsm.Run().execute(shell, r"cat; printf '\377%s' $WORD >&2; exit 3", input=text, env={"WORD": "bad"})
    assert (done.returncode, done.stdout, done.stderr) == (3, text, "\ufffdbad")


@pytest.mark.parametrize("last", ["wait", "trap '' TERM; wait"])
@pytest.mark.parametrize(("kind", "status"), [(fsm.read, "cancelled"), (fsm.write, "effect_uncertain")])
async def test_a_stop_ends_the_whole_group(shell, line, kind, status, last):
    run = fsm.Run(grace=2 if kind is fsm.write else 5)
    async with running(run, kind(shell, name="shell"), FAMILY.format(last)):
        leader = await line.leader()
        watch = Stopwatch()
        run.cancel()
    assert watch.within(2)
    assert statuses(run.outcome) == [("shell", status)]
    assert line.is_dead()
    if kind is fsm.read:
        assert run.outcome.still_running == ()
        with pytest.raises(ProcessLookupError):  # A zombie would still take a signal.
            os.kill(leader, 0)


async def test_a_timeout_ends_the_whole_group(shell, line):
    async with running(fsm.Run(), fsm.read(shell, timeout=1), FAMILY.format("wait")) as ending:
        await line.leader()
    assert isinstance(ending.error, fsm.StepTimedOut)
    assert line.is_dead()


async def test_a_stop_lets_the_command_tidy_up(shell, line, tmp_path):
    run = fsm.Run(grace=500)
    async with running(run, fsm.read(shell), "trap 'touch tidied; exit' TERM; " + FAMILY.format("wait")):
        await line.leader()
        run.cancel()
    assert (tmp_path / "tidied").exists()
    assert line.is_dead()


async def test_a_write_may_finish_after_a_stop(shell, line, tmp_path):
    run = fsm.Run(grace=60)
    async with running(run, fsm.write(shell), "echo $$ >line; until [ -e go ]; do sleep 0.01; done; echo done"):
        await line.leader()
        run.cancel()
        (tmp_path / "go").touch()
    (step,) = run.outcome.steps
    assert (step.effect_status, step.result.stdout) == ("confirmed", "done\n")


async def test_what_the_command_leaves_behind_ends_with_it(shell, line):
    done = await fsm.Run().execute(shell, "exec 3>line; sleep 600 & echo left")
    assert done.stdout == "left\n"
    assert line.is_dead()


async def test_a_process_that_has_left_the_group_cannot_hold_the_step():
    leave = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    done = await fsm.Run().execute(fsm.run_process, [sys.executable, "-c", leave])
    os.kill(int(done.stdout), signal.SIGKILL)
    assert done.returncode == 0


async def test_no_process_starts_in_an_interrupted_step(tmp_path):
    @fsm.read
    def late():
        fsm.current_run().cancel()
        fsm.run_process_sync(["touch", tmp_path / "started"])

    with pytest.raises(fsm.RunCancelled):
        await fsm.Run().execute(late)
    assert not (tmp_path / "started").exists()


async def test_endless_output_is_cut_and_says_so():
    done = await fsm.Run().execute(fsm.run_process, ["head", "-c", str(OUTPUT_LIMIT + 7), "/dev/zero"])
    assert done.stdout == "\0" * OUTPUT_LIMIT + "\n[7 more bytes were left out]"


@pytest.mark.parametrize(
    ("command", "options", "error", "words"),
    [
        ("ls -l", {}, TypeError, "shell=True"),
        (["ls", "-l"], {"shell": True}, TypeError, "shell=True"),
        (["ls"], {"timeout": 1}, TypeError, "no option 'timeout'"),
        (["no-such-program"], {}, FileNotFoundError, "no-such-program"),
    ],
)
async def test_a_bad_command_is_an_ordinary_error(command, options, error, words):
    with pytest.raises(error, match=words):
        await fsm.Run().execute(fsm.run_process, command, **options)
