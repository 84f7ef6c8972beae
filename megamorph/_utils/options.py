"""Declaration of options as dataclass fields, from which the Python signatures and the command line are derived.

A command's options are one frozen dataclass. Each field holds the option's name, type, default and help:

    confounds: Annotated[Sequence[str], Option("A column to adjust for.", flag="--confound", metavar="COL")] = ()
"""

import annotationlib
import inspect
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import update_wrapper
from typing import Annotated, Any, Concatenate, TypeAliasType, get_args, get_origin

_DOCSTRING_WIDTH = 100


@dataclass(frozen=True)
class Option:
    """The help text and command-line form of one option.

    Attributes
    ----------
    help
        The description, for both `--help` and the docstring. It names other options in backticks, as Python does.
    flag
        The flag, if it is not the field's name with hyphens.
    aliases
        Other spellings of the flag.
    metavar
        The placeholder for the value in `--help`.
    is_argument
        Whether the command line takes the value by position.
    is_required
        Whether the command line requires the option although Python has a default for it.
    minimum
        The smallest number that the command line accepts.
    cli_type
        The type on the command line, if it cannot be derived from the field's type.
    """

    help: str
    _: KW_ONLY
    flag: str | None = None
    aliases: tuple[str, ...] = ()
    metavar: str | None = None
    is_argument: bool = False
    is_required: bool = False
    minimum: int | None = None
    cli_type: type | None = None


@dataclass(frozen=True)
class OptionField:
    """An option's declaration. The annotation of `parameter` is the bare type."""

    parameter: inspect.Parameter
    option: Option

    @classmethod
    def from_parameter(cls, parameter: inspect.Parameter) -> OptionField:
        """Split a parameter's annotation, which must be `Annotated[T, Option(...)]` or an alias of that."""
        annotation = parameter.annotation
        if isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        if get_origin(annotation) is not Annotated:
            raise TypeError(f"Parameter {parameter.name!r} must be annotated with an Option, but is {annotation!r}.")
        value_type, option = get_args(annotation)
        return cls(parameter.replace(annotation=value_type), option)

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def flag(self) -> str:
        return self.option.flag or f"--{self.name.replace('_', '-')}"

    @property
    def negative_flag(self) -> str:
        return self.flag.replace("--", "--no-", 1)


def get_option_fields(options_class: Callable[..., object]) -> list[OptionField]:
    """Return the declarations of an options dataclass: the positional ones, then its own, then the inherited ones."""
    bases = getattr(options_class, "__mro__", ())

    def get_sort_key(parameter: inspect.Parameter) -> int:
        if parameter.kind is not parameter.KEYWORD_ONLY:
            return 0
        return sum(parameter.name in getattr(base, "__dataclass_fields__", ()) for base in bases)

    parameters = sorted(inspect.signature(options_class).parameters.values(), key=get_sort_key)
    return [OptionField.from_parameter(parameter) for parameter in parameters]


def coerce_to_tuples(options: object, *names: str) -> None:
    """Replace the named fields of a frozen dataclass with tuples. A scalar becomes one item, and None no items."""
    for name in names:
        value = getattr(options, name)
        if value is None:
            value = ()
        elif isinstance(value, str) or not isinstance(value, Iterable):
            value = (value,)
        object.__setattr__(options, name, tuple(value))


class expand_options[**P, O]:
    """Decorator that replaces a function's `options` parameter with the fields of `options_class`.

    Type checkers, `help` and `inspect.signature` all see the fields as the function's parameters.
    """

    def __init__(self, options_class: Callable[P, O]) -> None:
        self._options_class = options_class

    def __call__[R](self, function: Callable[[O], R]) -> Callable[P, R]:
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(self._options_class(*args, **kwargs))

        _copy_interface(call_function, function, self._options_class)
        return call_function


class expand_method_options[**P, O]:
    """Decorator like `expand_options`, for a method of `(self, options)`."""

    def __init__(self, options_class: Callable[P, O]) -> None:
        self._options_class = options_class

    def __call__[S, R](self, method: Callable[[S, O], R]) -> Callable[Concatenate[S, P], R]:
        def call_method(instance: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
            return method(instance, self._options_class(*args, **kwargs))

        _copy_interface(call_method, method, self._options_class)
        return call_method


def _copy_interface(wrapper: Any, function: Callable[..., object], options_class: Callable[..., object]) -> None:
    """Give `wrapper` the name, signature and docstring of `function`, with the fields in place of `options`."""
    fields = get_option_fields(options_class)
    # Evaluating the return annotation would import the module that defines the result.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    leading_parameters = [*signature.parameters.values()][:-1]
    update_wrapper(wrapper, function)
    wrapper.__signature__ = signature.replace(parameters=[*leading_parameters, *(field.parameter for field in fields)])
    wrapper.__doc__ = _insert_parameters_section(inspect.getdoc(function) or "", fields)


def _insert_parameters_section(docstring: str, fields: list[OptionField]) -> str:
    lines = ["Parameters", "----------"]
    for field in fields:
        parameter = field.parameter
        default = "" if parameter.default is parameter.empty else f", default {parameter.default!r}"
        type_name = annotationlib.type_repr(parameter.annotation).replace("collections.abc.", "")
        lines.append(f"{field.name} : {type_name}{default}")
        lines += textwrap.wrap(field.option.help, _DOCSTRING_WIDTH, initial_indent="    ", subsequent_indent="    ")
    description, heading, returns = docstring.partition("\n\nReturns\n-------")
    return f"{description}\n\n{'\n'.join(lines)}{heading}{returns}"
