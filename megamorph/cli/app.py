"""The Typer application and the entry point."""

import gc
import logging
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn, override

import typer
from typer.core import TyperCommand

from megamorph import __version__
from megamorph.cli.commands import COMMANDS
from megamorph.cli.options import Command
from megamorph.cli.output import ExitStatus, print_log_messages, print_output
from megamorph.cli.translation import MessageTranslator
from megamorph.exceptions import MegamorphError

_FIELDS_BY_COMMAND = {command.name: command.fields for command in COMMANDS}
_REPEATED_FLAG_HINTS = {
    "--where": "Join conditions with `and`.",
    "--target": "`megamorph run` fits several.",
    "--model": "`megamorph compare` takes several.",
}


class _StrictCommand(TyperCommand):
    """A command that rejects a repeated single-value option, of which Typer would silently keep the last value."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parsed_options = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(parsed_options).items():
            if count > 1 and not option.multiple:
                flag = option.opts[0]
                raise MegamorphError(f"`{self.name}` takes one {flag}. {_REPEATED_FLAG_HINTS.get(flag, '')}".strip())
        return super().parse_args(ctx, args)


def _make_callback(command: Command) -> Callable[..., None]:
    """Return the function that Typer calls, which runs `command` and prints its messages and output."""

    def run_command(*, as_json: bool, **values: object) -> None:
        translate = MessageTranslator(_FIELDS_BY_COMMAND, command.name, user_text=str(values)).translate
        try:
            with print_log_messages(translate):
                output = command.run(values)
        except MegamorphError as error:
            raise MegamorphError(translate(str(error))) from error
        print_output(output, translate, as_json=as_json)
        if output.has_failures:
            raise typer.Exit(ExitStatus.PARTIAL_FAILURE)

    command.set_typer_signature(
        run_command, translate_help=MessageTranslator(_FIELDS_BY_COMMAND, command.name).translate
    )
    return run_command


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"megamorph {__version__}")
        raise typer.Exit


def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Brain morphometry and prediction on pooled, multi-site MRI cohorts. For research; not a medical device."""


def create_app() -> typer.Typer:
    """Build the application, with every command."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_declare_global_options)
    for command in COMMANDS:
        app.command(command.name, cls=_StrictCommand, help=command.help)(_make_callback(command))
    return app


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Filter out Dask's traceback for a lost connection, which the command reports as an error itself."""
    return not record.exc_info


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit with an `ExitStatus`."""
    gc.set_threshold(20_000)  # With the default, garbage collection takes a third of `status` on a large study.
    logging.getLogger("distributed.client").addFilter(_has_no_traceback)
    # Batch systems stop jobs with SIGTERM. Treat it like Ctrl-C, so that the lease is released.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        create_app()(arguments, prog_name="megamorph")
    except SystemExit as exit_request:
        if exit_request.code == ExitStatus.INTERRUPTED:
            typer.echo("Stopped. Finished work is stored: run the command again to resume.", err=True)
        raise
    except (MegamorphError, OSError, MemoryError) as error:
        typer.echo(f"Error: {error or type(error).__name__}", err=True)
    except Exception:
        traceback.print_exc()  # A bug. Python's own exit status, 1, would mean that the command had finished.
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    sys.exit(ExitStatus.ERROR)
