"""The pytest plugin's options. It lives outside the package, so that pytest loads none of agentfsm until asked."""

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("agentfsm").addoption
    add("--fsm-cov", action="store_true", help="Report the rows of your machines that no test took.")
    add("--fsm-cov-machine", action="append", default=[], metavar="NAME", help="Report on this machine. Repeatable.")
    add("--fsm-cov-fail-under", type=float, metavar="PERCENT", help="Fail if fewer of a machine's rows were taken.")
    add("--fsm-cov-diagram", type=Path, metavar="FILE", help="Draw each machine, with the rows never taken marked.")


def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    if option.fsm_cov or option.fsm_cov_machine or option.fsm_cov_diagram or option.fsm_cov_fail_under is not None:
        from agentfsm.testing.plugin import Coverage

        config.pluginmanager.register(Coverage(config), "agentfsm-coverage")
