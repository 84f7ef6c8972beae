"""Derivation of Typer's parameters from option declarations, and the options that only the command line has."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from types import GenericAlias, NoneType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

import typer

from megamorph import workflows
from megamorph._utils.options import Option, OptionField, get_option_fields
from megamorph._utils.types import ImageLike
from megamorph.cli.output import CommandOutput, Translate
from megamorph.workflows.options import ExecutorOptions

_JSON_PARAMETER = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print only one JSON object on standard output.")],
)


@dataclass(frozen=True)
class StudyArgument:
    """The STUDY argument of a command that needs no workers."""

    study: Annotated[str, Option("The study's directory or URL.", metavar="STUDY", is_argument=True)]

    def open_context(self) -> workflows.StudyContext:
        return workflows.StudyContext(self.study)


@dataclass(frozen=True)
class StudyWithWorkers(StudyArgument, ExecutorOptions):
    """The STUDY argument, with `--workers` and `--scheduler`."""

    def open_context(self) -> workflows.StudyContext:
        return workflows.StudyContext(self.study, workers=self.workers, scheduler=self.scheduler)


class Command:
    """A command, defined by a function whose docstring is its help.

    Each parameter of the function is an options dataclass, which contributes all of its fields, or is annotated with
    one `Option`. Positional arguments follow the order of the parameters.
    """

    def __init__(self, name: str, function: Callable[..., CommandOutput]) -> None:
        self.name = name
        self.help = function.__doc__
        self._function = function
        self._parameters = inspect.signature(function).parameters.values()
        self._fields_by_parameter = {parameter.name: _get_fields(parameter) for parameter in self._parameters}
        self.fields = [field for fields in self._fields_by_parameter.values() for field in fields]

    def run(self, values: Mapping[str, object]) -> CommandOutput:
        """Call the function with Typer's parsed `values`, in which None means that an option was not given."""
        arguments: dict[str, object] = {}
        for parameter in self._parameters:
            fields = self._fields_by_parameter[parameter.name]
            user_values = {field.name: values[field.name] for field in fields if values[field.name] is not None}
            if isinstance(parameter.annotation, type):
                arguments[parameter.name] = parameter.annotation(**user_values)
            else:
                arguments |= user_values
        return self._function(**arguments)

    def set_typer_signature(self, callback: Any, *, translate_help: Translate) -> None:
        """Give `callback` a parameter for each option and for `--json`, since Typer reads options from signatures."""
        fields = sorted(self.fields, key=lambda field: hasattr(ExecutorOptions, field.name))  # List those last.
        parameters = [*(_to_typer_parameter(field, translate_help) for field in fields), _JSON_PARAMETER]
        callback.__signature__ = inspect.Signature(parameters)
        callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _get_fields(parameter: inspect.Parameter) -> list[OptionField]:
    if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
        return get_option_fields(parameter.annotation)
    return [OptionField.from_parameter(parameter)]


def _to_typer_parameter(field: OptionField, translate_help: Translate) -> inspect.Parameter:
    option, default = field.option, field.parameter.default
    cli_type = option.cli_type or _derive_cli_type(field.parameter.annotation)
    help_text = translate_help(option.help)
    if option.is_argument:
        declaration = typer.Argument(metavar=option.metavar, help=help_text)
    else:
        flag = f"{field.flag}/{field.negative_flag}" if default is True else field.flag
        if get_origin(cli_type) is list:
            help_text += " May be repeated."
        if default == ():
            default = None
        declaration = typer.Option(flag, *option.aliases, metavar=option.metavar, help=help_text, min=option.minimum)
    if option.is_argument or option.is_required:
        default = inspect.Parameter.empty
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[cli_type, declaration]
    )


def _derive_cli_type(annotation: object) -> Any:
    """Return the type that Typer parses: bool, int, float or str, or a list of one if a sequence is accepted."""
    members = list(_flatten_union(annotation))
    for member in members:
        if get_origin(member) is Sequence:
            return GenericAlias(list, _derive_cli_type(get_args(member)[0]))
    return members[0] if members[0] in (bool, int, float) else str


def _flatten_union(annotation: object) -> Iterator[object]:
    if annotation is ImageLike:
        yield str  # Evaluating this alias would need nibabel.
    elif isinstance(annotation, TypeAliasType):
        yield from _flatten_union(annotation.__value__)
    elif get_origin(annotation) is Union:
        for member in get_args(annotation):
            yield from _flatten_union(member)
    elif annotation is not NoneType:
        yield annotation
