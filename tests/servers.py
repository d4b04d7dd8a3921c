"""Real PostgreSQL, PgBouncer and Temporal dev servers on loopback, for the tests marked `scale` and the benchmarks.

`make test-scale` installs their programs. Each class is a context manager, and starts empty.
"""

import glob
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

TOOLS = Path(__file__).parent.parent / ".tools"


def program(name):
    folders = [os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin"), *glob.glob(f"{TOOLS}/*/bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise RuntimeError(f"There is no `{name}` program. `make test-scale` installs it.")
    return Path(found).resolve()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unprivileged(folder):
    """The options of `Popen` for a server that refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    shutil.chown(folder, "nobody")
    return {"user": "nobody", "extra_groups": []}


class Server:
    """A child process with a folder and a port of its own, which both outlast a restart."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="agentfsm-server-"))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        """Returns once the server answers. Does nothing if it is running."""
        if self.process is not None:
            return
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = self.spawn(stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=self.folder)
        give_up = time.monotonic() + 60
        while subprocess.run(self.health_check(), capture_output=True).returncode != 0:
            if self.process.poll() is not None or time.monotonic() > give_up:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)

    def stop(self, *, crash=False):
        """With `crash`, the server gets no time to save anything."""
        if self.process is not None:
            self.process.send_signal(self.CRASH if crash else signal.SIGINT)
            self.process.wait(60)
            self.process = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()


class Postgres(Server):
    CRASH = signal.SIGQUIT

    def __init__(self):
        self.bin = program("initdb").parent
        super().__init__()
        self.password = secrets.token_hex(12)
        self.numbers = itertools.count(1)
        self.account = unprivileged(self.folder)

    def spawn(self, **streams):
        if not (self.folder / "data").exists():
            (self.folder / "password").write_text(self.password)
            options = ["-U", "tester", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--locale=C", "-N"]
            subprocess.run([self.bin / "initdb", "-D", "data", *options], check=True, **streams, **self.account)
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return subprocess.Popen([self.bin / "postgres", "-D", "data", *options], **streams, **self.account)

    def health_check(self):
        return [self.bin / "pg_isready", "-d", self.url()]

    def url(self, database="postgres"):
        return f"postgresql://tester:{self.password}@{self.address}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{next(self.numbers)}"
        subprocess.run([self.bin / "createdb", f"--maintenance-db={self.url()}", name], check=True)
        return self.url(name)


class PgBouncer(Server):
    """In transaction mode, with three connections to the database at `url`, which it hands out in turn."""

    def __init__(self, postgres, url):
        super().__init__()
        self.postgres = postgres
        self.url = url.replace(postgres.address, self.address)

    def spawn(self, **streams):
        (self.folder / "users").write_text(f'"tester" "{self.postgres.password}"')
        (self.folder / "settings").write_text(f"""[databases]
* = host=127.0.0.1 port={self.postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
""")
        return subprocess.Popen([program("pgbouncer"), "settings"], **streams, **unprivileged(self.folder))

    def health_check(self):
        return [self.postgres.bin / "pg_isready", "-d", self.url]


class Temporal(Server):
    """Clients connect to `address`, in the namespace `default`."""

    CRASH = signal.SIGKILL

    def spawn(self, **streams):
        options = ["--headless", "--ip=127.0.0.1", f"--port={self.port}", "--db-filename=temporal.db"]
        offline = "--dynamic-config-value=frontend.enableServerVersionCheck=false"
        return subprocess.Popen([program("temporal"), "server", "start-dev", *options, offline], **streams)

    def health_check(self):
        return [program("temporal"), "workflow", "count", f"--address={self.address}", "--command-timeout=5s"]


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The server, running, even if an earlier test left it stopped."""
    postgres_server.start()
    return postgres_server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture(scope="session")
def temporal():
    with Temporal() as server:
        yield server
