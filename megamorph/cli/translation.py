"""Translation of the Python names in messages to flags and commands.

The library writes its messages for Python callers, with the names in backticks:

    `confounds`                  `--confound`
    `keep_rows=True`             `--keep-rows`
    `site='none'`                `--site none`
    `Study.status`               `megamorph status`
    `Study.fit(harmonise=True)`  `megamorph fit --harmonise`
"""

import ast
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from megamorph._utils.options import OptionField

_BACKTICKED = re.compile(r"`([^`\n]+)`")
_PARAMETER = re.compile(r"(?P<name>\w+)(?:=(?P<value>.+))?")
_COMMAND = re.compile(r"(?:Study|Model|megamorph)\.(?P<name>\w+)(?:\(.*\))?")


@dataclass(frozen=True)
class MessageTranslator:
    """A translator for the messages of one command. It leaves a name that it does not know unchanged.

    `user_text` holds the command's arguments. Backticks that occur in it, as around a column in an expression, belong
    to the user's own input, and are not translated either.
    """

    fields_by_command: Mapping[str, Sequence[OptionField]]
    command_name: str
    user_text: str = ""

    def translate(self, message: str) -> str:
        return _BACKTICKED.sub(self._translate_match, message)

    def _translate_match(self, match: re.Match[str]) -> str:
        if match[0] in self.user_text:
            return match[0]
        code = match[1]
        return f"`{self._translate_command(code) or self._translate_parameter(code, self.command_name) or code}`"

    def _translate_command(self, code: str) -> str | None:
        match = _COMMAND.fullmatch(code)
        if not match or match["name"] not in self.fields_by_command:
            return None
        try:
            expression = ast.parse(code, mode="eval").body
        except SyntaxError:
            return None
        words: list[str | None] = ["megamorph", match["name"]]
        if isinstance(expression, ast.Call):
            words += [_format_value(_parse_value(ast.unparse(argument))) for argument in expression.args]
            words += [self._translate_parameter(ast.unparse(keyword), match["name"]) for keyword in expression.keywords]
        return None if None in words else " ".join(filter(None, words))

    def _translate_parameter(self, code: str, command_name: str) -> str | None:
        match = _PARAMETER.fullmatch(code)
        field = self._find_field(match["name"], command_name) if match else None
        if match is None or field is None:
            return None
        name = (field.option.metavar or field.name).removesuffix("...") if field.option.is_argument else field.flag
        value = _parse_value(match["value"] or "...")
        if value is True or value is Ellipsis:
            return name
        if value is False or value is None:
            return field.negative_flag if field.parameter.default is True else None
        items = value if isinstance(value, list | tuple) else [value]
        return " ".join(f"{name} {_format_value(item)}" for item in items)

    def _find_field(self, name: str, command_name: str) -> OptionField | None:
        """Look `name` up among the command's own options, and then among the flags of the other commands."""
        other_flags = (
            field for fields in self.fields_by_command.values() for field in fields if not field.option.is_argument
        )
        return next(
            (field for field in (*self.fields_by_command[command_name], *other_flags) if field.name == name), None
        )


def _parse_value(source: str) -> object:
    """Evaluate a Python literal. Anything else, such as the placeholder in `folds=N`, stays as text."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(source)
    return source


def _format_value(value: object) -> str:
    return "..." if value is Ellipsis else shlex.quote(str(value))
