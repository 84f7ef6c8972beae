"""What commands print and how they exit. Results go to standard output; progress and warnings to standard error."""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import override

import typer

type Translate = Callable[[str], str]


class ExitStatus(IntEnum):
    """The exit statuses other than success."""

    PARTIAL_FAILURE = 1  # The command finished, but some scans failed or some data are damaged.
    ERROR = 2  # The command could not run.
    INTERRUPTED = 130


@dataclass(frozen=True)
class CommandOutput:
    """A command's result, as the `document` that `--json` prints and as the `text` that is printed otherwise."""

    document: Mapping[str, object]
    text: str = ""
    has_failures: bool = False


def make_files_output(files: list[str], directory: object = "") -> CommandOutput:
    """Describe the files that a command wrote to `directory`."""
    return CommandOutput({"files": files}, files[0] if len(files) == 1 else f"{len(files)} files in {directory}")


def print_output(output: CommandOutput, translate: Translate, *, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(_to_json_value(output.document, translate), allow_nan=False))
    elif output.text:
        typer.echo(translate(output.text))


def _to_json_value(value: object, translate: Translate) -> object:
    """Convert NumPy values to Python values and non-finite numbers to None, and translate the strings."""
    if isinstance(value, str):
        return translate(value)
    if isinstance(value, dict):
        return {str(key): _to_json_value(item, translate) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, translate) for item in value]
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist(), translate)
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each record, because a progress bar replaces it while it is shown."""

    def __init__(self, translate: Translate) -> None:
        super().__init__()
        self._translate = translate

    @override
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + self._translate(record.getMessage()), file=sys.stderr)


@contextmanager
def print_log_messages(translate: Translate) -> Iterator[None]:
    """Print the package's log messages of level INFO and above to standard error."""
    logger, handler = logging.getLogger("megamorph"), _StderrHandler(translate)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
