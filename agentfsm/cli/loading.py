"""Finds the object that `FILE.py:NAME` stands for."""

import importlib.util
import sys
from pathlib import Path
from traceback import walk_tb
from typing import Any

from agentfsm.cli.errors import refuse
from agentfsm.machine.validation import InvalidDefinition


def load(target: str) -> Any:
    """Runs the file as a module that can import its neighbours, as `python FILE.py` could."""
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        refuse(f"{target!r} doesn't name anything in a file. Write FILE.py:NAME, such as agent.py:main.")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(_free_name(path.stem), path)
    if not path.is_file() or spec is None or spec.loader is None:
        refuse(f"There is no file {file}.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (InvalidDefinition, SyntaxError, ImportError) as error:
        refuse(f"{file} can't be loaded: {error}")
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == spec.origin]
        where = f" (line {lines[-1]})" if lines else ""
        refuse(f"{file} can't be loaded: {type(error).__name__}: {error}{where}")
    if not hasattr(module, name):
        public = ", ".join(key for key in vars(module) if not key.startswith("_"))
        refuse(f"{file} has no {name!r}. It has: {public or 'nothing'}.")
    return getattr(module, name)


def _free_name(name: str) -> str:
    return _free_name(name + "_") if name in sys.modules else name
