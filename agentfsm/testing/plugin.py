"""What `pytest --fsm-cov` does. `pytest_agentfsm` loads this only when it is asked for."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from agentfsm import diagram
from agentfsm.machine.built_in import BUILT_IN
from agentfsm.machine.definition import Definition
from agentfsm.machine.text import printable
from agentfsm.testing.coverage import Taken, recording, table_key
from agentfsm.testing.search import row_keys

_FORMATS = (".svg", ".png", ".dot", ".mmd", ".md")
_NEVER_TAKEN = diagram.Mark("never taken")


class Coverage:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.names: list[str] = config.option.fsm_cov_machine
        self.threshold: float = config.option.fsm_cov_fail_under or 0
        self.picture: Path | None = config.option.fsm_cov_diagram
        if not 0 <= self.threshold <= 100:
            raise pytest.UsageError(f"--fsm-cov-fail-under is a percentage from 0 to 100, not {self.threshold:g}.")
        if self.picture and self.picture.suffix.lower() not in _FORMATS:
            raise pytest.UsageError(f"--fsm-cov-diagram must end in one of {', '.join(_FORMATS)}.")
        self.lines: list[str] = []
        self.failures: list[str] = []
        self.from_workers: list[dict[str, list[tuple[str, str]]]] = []
        self.recorder = ExitStack()
        self.taken: Taken = self.recorder.enter_context(recording())
        config.add_cleanup(self.recorder.close)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.from_workers.append(getattr(node, "workeroutput", {}).get("fsm_cov", {}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.recorder.close()
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["fsm_cov"] = {export: list(rows) for export, rows in self.taken.items()}
            return
        if self.config.option.collectonly:
            return
        for output in self.from_workers:
            for export, rows in output.items():
                self.taken.setdefault(export, set()).update(rows)
        machines = self._chosen()
        for (definition, taken), stem in zip(machines, _file_stems(machines), strict=True):
            self._report(definition, taken, stem)
        if self.failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines or self.failures:
            terminalreporter.section("agentfsm: rows taken")
        for line in self.lines:
            terminalreporter.line(printable(line))
        for failure in self.failures:
            terminalreporter.line(printable(f"FAIL: {failure}"), red=True)

    def _chosen(self) -> list[tuple[Definition, set[tuple[str, str]]]]:
        """Those named, or else the user's own, or else ours."""
        machines = {export: (diagram.from_json(export), self.taken[export]) for export in sorted(self.taken)}
        if self.names:
            known = sorted({definition.name for definition, _ in machines.values()})
            self.failures += [f"No machine is named {n!r}. There are {known}." for n in self.names if n not in known]
            return [machine for machine in machines.values() if machine[0].name in self.names]
        ours = set(map(table_key, BUILT_IN.values()))
        return [machines[export] for export in machines if export not in ours] or list(machines.values())

    def _report(self, definition: Definition, taken: set[tuple[str, str]], stem: str) -> None:
        rows = [key[1:] for key in row_keys(definition)]
        missed = [row for row in rows if row not in taken]
        count = len(rows) - len(missed)
        percent = 100 * count / len(rows) if rows else 100
        self.lines.append(f"{definition.name}: {count} of {len(rows)} rows ({int(percent)}%)")
        self.lines += [f"  never taken  {source}: {row}" for source, row in missed]
        if percent < self.threshold:
            self.failures.append(f"{definition.name} is under {self.threshold:g}%.")
        if self.picture:
            path = self.config.invocation_params.dir / self.picture.with_stem(self.picture.stem + stem)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                diagram.write(definition, path, marks=dict.fromkeys(missed, _NEVER_TAKEN), stops=False)
            except (OSError, diagram.RendererMissing) as error:
                self.failures.append(f"The diagram can't be written: {error}")
            else:
                self.lines.append(f"  diagram      {self.picture.with_name(path.name)}")


def _file_stems(machines: list[tuple[Definition, Any]]) -> Iterator[str]:
    """What tells the machines' diagrams apart, if there are several."""
    seen: Counter[str] = Counter()
    for definition, _ in machines:
        name = re.sub(r"\W+", "_", definition.name).lower()
        seen[name] += 1
        yield "" if len(machines) == 1 else f"-{name}" if seen[name] == 1 else f"-{name}-{seen[name]}"
