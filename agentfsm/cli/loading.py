"""Finds the object that `FILE.py:NAME` or `module:NAME` stands for."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from inspect import getattr_static
from itertools import takewhile
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any

from agentfsm import InvalidDefinition, Observer, Run, observe
from agentfsm.cli.errors import refuse

_AGENTS_MODULES: dict[Path, ModuleType] = {}
"""The modules that the agent's import loaded, by file. `--phases` reuses them, so its guards see the agent's state."""


class _Interceptor(Observer):
    """Stops each run before its first step."""

    stopped_one = False

    def run_started(self, run: Run) -> None:
        self.stopped_one = True
        run.cancel("its file is only being imported", resumable=True)


def load_agent(target: str) -> Any:
    return _named(target, load_agents_module)


def load(target: str) -> Any:
    return _named(target, _load_module)


def load_agents_module(file: str) -> ModuleType:
    """Refuses a file that runs its agent as it is imported: it would make each write then, and again afterwards."""
    interceptor = _Interceptor()

    def check() -> None:
        if interceptor.stopped_one:
            refuse(
                f"{file} starts a run as it is imported, so the agent would run twice. "
                'Put that code under `if __name__ == "__main__":`.'
            )

    undo, earlier = observe(interceptor), set(sys.modules)
    try:
        loaded = _load_module(file, check)
    finally:
        undo()
    for name, module in sys.modules.copy().items():
        # Not `getattr`, which would make a lazy module load.
        if name not in earlier and isinstance(file := getattr_static(module, "__file__", None), str):
            _AGENTS_MODULES[Path(file).resolve()] = module
    return loaded


def _named(target: str, load_module: Callable[[str], ModuleType]) -> Any:
    file, _, name = target.rpartition(":")
    if not name or not (file.lower().endswith(".py") or is_module_name(file)):
        refuse(f"{target!r} doesn't name anything. Write FILE.py:NAME or module:NAME, such as agent.py:main.")
    module = load_module(file)
    if not hasattr(module, name):
        public = ", ".join(k for k, v in vars(module).items() if not (k.startswith("_") or isinstance(v, ModuleType)))
        refuse(f"{file} has no {name!r}. It has: {public or 'nothing'}.")
    return getattr(module, name)


def _load_module(file: str, check: Callable[[], None] = lambda: None) -> ModuleType:
    """`check` follows the import, whether or not that has failed, and its refusal comes first."""
    path, is_file = Path(file).resolve(), file.lower().endswith(".py")
    if not (path.is_file() if is_file else is_module_name(file)):
        refuse(f"There is no file {file}.")
    try:
        module = _import_file(path) if is_file else _import_module(file)
    except (Exception, SystemExit) as error:
        check()
        if isinstance(error, InvalidDefinition | SyntaxError | ImportError):
            refuse(f"{file} can't be loaded: {error}")
        lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == str(path)]
        where = f" (line {lines[-1]})" if lines else ""
        refuse(f"{file} can't be loaded: {type(error).__name__}: {error}{where}")
    check()
    return module


def is_module_name(word: str) -> bool:
    return all(map(str.isidentifier, word.split(".")))


def _import_module(name: str) -> ModuleType:
    """From the current folder or what is installed, as under `python -m`."""
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    return _AGENTS_MODULES.get(path) or _import_from_package(path) or _run_as_script(path)


def _import_from_package(path: Path) -> ModuleType | None:
    """Under its full name, so that relative imports work and its package gets the same module, not a copy."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    if not packages:
        return None
    root = packages[-1].parent
    parts = path.relative_to(root).with_suffix("").parts
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))
    top = importlib.util.find_spec(parts[0]) if all(map(str.isidentifier, parts)) else None
    if top is None or Path(top.origin or "").resolve().parent != packages[-1]:  # Its name is taken, or is no name.
        return None
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _run_as_script(path: Path) -> ModuleType:
    """It can import its neighbours, as under `python FILE.py`."""
    loader = SourceFileLoader(_free_name(path.stem), str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)  # type: ignore[arg-type]
    assert spec is not None
    sys.path.insert(0, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _free_name(name: str) -> str:
    return _free_name(name + "_") if name in sys.modules else name
