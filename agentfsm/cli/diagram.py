"""The `diagram` and `diff` commands."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from agentfsm.cli.errors import refuse
from agentfsm.cli.loading import is_module_name, load
from agentfsm.machine.definition import Definition
from agentfsm.machine.run import RUN
from agentfsm.machine.step import STEP
from agentfsm.machine.text import printable
from agentfsm.machine.validation import InvalidDefinition

BUILT_IN = {machine.name: machine for machine in (RUN, STEP)}
DIFFERENT = 1
_TARGET = "run, step, FILE.py:NAME or a JSON export"


class Format(StrEnum):
    DOT = "dot"
    SVG = "svg"
    PNG = "png"
    MERMAID = "mermaid"
    MARKDOWN = "markdown"
    JSON = "json"


def definition(target: str) -> Definition:
    if not isinstance(found := find(target), Definition):
        refuse(f"{target} is a {type(found).__name__}. Name a Definition.")
    return found


def find(target: str) -> Any:
    """What `run`, `step`, `FILE.py:NAME`, `module:NAME` or the path of a JSON export stands for."""
    from agentfsm.diagram.export import from_json

    if target in BUILT_IN:
        return BUILT_IN[target]
    module, _, name = target.partition(":")
    if ".py:" in f"{target.lower()}:" or (is_module_name(module) and name.isidentifier()):
        try:
            with redirect_stdout(sys.stderr):  # What the file prints is no part of a diagram.
                return load(target)
        except typer.Exit:
            raise
        except Exception as error:  # Left alone it would exit 1, which means "different".
            refuse(f"{target} can't be loaded: {type(error).__name__}: {error}")
    try:
        return from_json(Path(target).read_bytes())
    except OSError as error:
        refuse(f"{target} can't be read: {error.strerror}. Name {_TARGET}.")
    except InvalidDefinition as error:
        refuse(f"{target}: {error}")


def diagram(
    target: Annotated[str | None, typer.Argument(help=f"{_TARGET}. By default run, and for a folder step too.")] = None,
    format: Annotated[
        Format | None, typer.Option("--format", "-f", case_sensitive=False, help="By default the file's, or dot.")
    ] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="A file, or FOLDER/ for every format.")] = None,
    check: Annotated[
        str | None, typer.Option(help="Write nothing, and exit 1 if this file or folder is stale.")
    ] = None,
    stops: Annotated[bool, typer.Option(help="Draw the run's stops around your own phases.")] = True,
) -> None:
    """Draw a machine, or check that committed diagrams are up to date."""
    from agentfsm.diagram import formats

    if output is not None and check is not None:
        refuse("--check writes nothing. Give either --check or --output.")
    place = output if check is None else check
    around = None if stops else False
    with _reported():
        if place is None:
            _print(formats.content(definition(target or "run"), format or "dot", stops=around), format)
            return
        path, folder = Path(place), place.endswith(("/", "\\")) or Path(place).is_dir()
        if check is not None and not path.exists():
            refuse(f"There is no {place}. Write it first, with --output.")
        if folder:
            machines = [definition(target)] if target else list(BUILT_IN.values())
            files = [file for machine in machines for file in _files(machine, path, format, there=check is not None)]
        else:
            files = [(definition(target or _owner(path)), path, format or formats.format_of(path))]
        if check is None:
            for path, data in [(path, formats.content(machine, kind, stops=around)) for machine, path, kind in files]:
                formats.save(path, data)
            return
        stale = [path for machine, path, kind in files if not formats.is_fresh(machine, path, kind, stops=around)]
    if stale:
        options = [
            *([target] if target else []),
            *(["--format", format] if format else []),
            *["--no-stops"] * (not stops),
        ]
        mend = shlex.join(["agentfsm", "diagram", *options, "-o", place])
        for line in (*(f"{path} is stale." for path in stale), f"To update: {mend}"):
            typer.echo(printable(line), err=True)
        raise typer.Exit(DIFFERENT)
    typer.echo(f"{len(files)} {'file is' if len(files) == 1 else 'files are'} up to date.")


def diff(
    old: Annotated[str, typer.Argument(help=_TARGET)],
    new: Annotated[str, typer.Argument(help=_TARGET)],
    format: Annotated[
        Format | None, typer.Option("--format", "-f", case_sensitive=False, help="By default the file's, or markdown.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file.")] = None,
) -> None:
    """List or draw what changed between two machines. Exit 1 if they differ."""
    from agentfsm.diagram import formats
    from agentfsm.diagram.difference import Difference

    with _reported():
        kind = format or (formats.format_of(output) if output else "markdown")
        if kind == "json":
            refuse("A diff has no JSON form. Use markdown, dot, svg, png or mermaid.")
        difference = Difference(_apart(old), _apart(new))
        draw = formats.DRAWINGS.get(kind)
        data = draw(difference.picture()) if draw else difference.to_markdown().encode()
        if output:
            formats.save(output, data)
        else:
            _print(data, format)
    if difference:
        raise typer.Exit(DIFFERENT)


def _apart(target: str) -> Definition:
    """Two checkouts have modules of the same names, and each file must get those of its own."""
    path, modules = list(sys.path), set(sys.modules)
    try:
        return definition(target)
    finally:
        added = [Path(folder) for folder in sys.path if folder not in path]
        for name in set(sys.modules) - modules:
            top = name.partition(".")[0]
            if any((folder / top).is_dir() or (folder / f"{top}.py").is_file() for folder in added):
                del sys.modules[name]
        sys.path[:] = path


def _owner(path: Path) -> str:
    return path.stem if path.stem in BUILT_IN else "run"


def _files(
    machine: Definition, folder: Path, only: Format | None, *, there: bool
) -> list[tuple[Definition, Path, str]]:
    """With `there`, those that exist: which formats to commit is the user's choice."""
    from agentfsm.diagram.formats import SUFFIXES

    stem = re.sub(r"[^\w-]", "_", machine.name) or "_"
    files = [(machine, folder / (stem + suffix), kind) for kind, suffix in SUFFIXES.items() if only in (None, kind)]
    files = [file for file in files if not there or file[1].exists()]
    if not files:
        refuse(f"{folder} has no diagram named {stem}.*. Name its machine (FILE.py:NAME), or write one with --output.")
    return files


def _print(data: bytes, format: Format | None) -> None:
    if format == "png" and sys.stdout.isatty():
        refuse("A PNG can't be shown in a terminal. Give --output FILE.png.")
    typer.echo(data, nl=False)


@contextmanager
def _reported() -> Iterator[None]:
    from agentfsm.diagram import RendererMissing

    try:
        yield
    except (ValueError, OSError, RendererMissing) as error:
        refuse(error)
