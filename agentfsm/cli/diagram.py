"""The `diagram` and `diff` commands."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import transitions
import typer

from agentfsm.cli.errors import refuse
from agentfsm.cli.loading import is_module_name, load
from agentfsm.machine.built_in import BUILT_IN
from agentfsm.machine.definition import Definition
from agentfsm.machine.text import printable
from agentfsm.machine.validation import InvalidDefinition
lazy from agentfsm.diagram import RendererMissing, formats
lazy from agentfsm.diagram.difference import Difference
lazy from agentfsm.diagram.export import from_json
lazy from agentfsm.diagram.formats import DRAWINGS, SUFFIXES

DIFFERENT = 1
_TARGET = f"{', '.join(BUILT_IN)}, FILE.py:NAME or a JSON export"


class Format(StrEnum):
    DOT = "dot"
    SVG = "svg"
    PNG = "png"
    MERMAID = "mermaid"
    MARKDOWN = "markdown"
    JSON = "json"


class _File(NamedTuple):
    machine: Definition
    path: Path
    format: str
    overview: bool


def definition(target: str, *, callbacks: bool = False) -> Definition:
    if not isinstance(found := find(target, callbacks=callbacks), Definition):
        refuse(f"{target} is a {type(found).__name__}. Name a Definition or a transitions.Machine.")
    return found


def find(target: str, *, callbacks: bool = False) -> Any:
    """What a target stands for. With `callbacks`, a `transitions.Machine` may have some, which are left out."""
    found = _loaded(target)
    try:
        is_theirs = isinstance(found, transitions.Machine)
        return Definition.from_transitions(found, ignore_callbacks=callbacks) if is_theirs else found
    except InvalidDefinition as error:
        refuse(f"{target}: {error}")


def _drawable(target: str) -> Definition:
    return definition(target, callbacks=True)


def _loaded(target: str) -> Any:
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
    target: Annotated[
        str | None, typer.Argument(help=f"{_TARGET}. By default run, and for a folder all of ours.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option("--format", "-f", case_sensitive=False, help="By default the file's, or dot.")
    ] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="A file, or FOLDER/ for every format.")] = None,
    check: Annotated[
        str | None, typer.Option(help="Write nothing, and exit 1 if this file or folder is stale.")
    ] = None,
    stops: Annotated[bool, typer.Option(help="Draw the run's stops around your own phases.")] = True,
    overview: Annotated[bool, typer.Option("--overview", help="Draw each group as one state, without guards.")] = False,
) -> None:
    """Draw a machine, or check that committed diagrams are up to date."""
    if output is not None and check is not None:
        refuse("--check writes nothing. Give either --check or --output.")
    place = output if check is None else check
    around = None if stops else False
    with _reported():
        if place is None:
            _print(
                formats.content(_drawable(target or "run"), format or "dot", stops=around, overview=overview), format
            )
            return
        path, folder = Path(place), place.endswith(("/", "\\")) or Path(place).is_dir()
        if check is not None and not path.exists():
            refuse(f"There is no {place}. Write it first, with --output.")
        if folder:
            views = [(_drawable(target), overview)] if target else _our_views(overview)
            files = [file for view in views for file in _files(*view, path, format, there=check is not None)]
            if not files:
                mend = "Name its machine (FILE.py:NAME), or write one with --output."
                refuse(f"{path} has no diagram named {_stem(*views[0])}.*. {mend}")
        else:
            machine, brief = (_drawable(target), False) if target else _our_view(path)
            files = [_File(machine, path, format or formats.format_of(path), overview or brief)]
        if check is None:
            contents = [formats.content(f.machine, f.format, stops=around, overview=f.overview) for f in files]
            for file, data in zip(files, contents, strict=True):
                formats.save(file.path, data)
            return
        stale = [
            f.path
            for f in files
            if not formats.is_fresh(f.machine, f.path, f.format, stops=around, overview=f.overview)
        ]
    if stale:
        options = [
            *([target] if target else []),
            *(["--format", format] if format else []),
            *["--no-stops"] * (not stops),
            *["--overview"] * overview,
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
        return _drawable(target)
    finally:
        added = [Path(folder) for folder in sys.path if folder not in path]
        for name in set(sys.modules) - modules:
            top = name.partition(".")[0]
            if any((folder / top).is_dir() or (folder / f"{top}.py").is_file() for folder in added):
                del sys.modules[name]
        sys.path[:] = path


def _our_views(overview: bool) -> list[tuple[Definition, bool]]:
    """What `diagrams/` holds: each of our tables in full, and the run's overview."""
    return [*([] if overview else ((machine, False) for machine in BUILT_IN.values())), (BUILT_IN["run"], True)]


def _our_view(path: Path) -> tuple[Definition, bool]:
    return next((view for view in _our_views(False) if _stem(*view) == path.stem), (BUILT_IN["run"], False))


def _stem(machine: Definition, overview: bool) -> str:
    return (re.sub(r"[^\w-]", "_", machine.name) or "_") + "-overview" * overview


def _files(machine: Definition, overview: bool, folder: Path, only: Format | None, *, there: bool) -> list[_File]:
    """With `there`, those that exist: which formats to commit is the user's choice."""
    kinds = [kind for kind in (DRAWINGS if overview else SUFFIXES) if only in (None, kind)]
    files = [_File(machine, folder / (_stem(machine, overview) + SUFFIXES[kind]), kind, overview) for kind in kinds]
    return [file for file in files if not there or file.path.exists()]


def _print(data: bytes, format: Format | None) -> None:
    if format == "png" and sys.stdout.isatty():
        refuse("A PNG can't be shown in a terminal. Give --output FILE.png.")
    typer.echo(data, nl=False)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RendererMissing) as error:
        refuse(error)
