import pytest

from megamorph.cli.commands import COMMANDS
from megamorph.cli.translation import MessageTranslator

FIELDS_BY_COMMAND = {command.name: command.fields for command in COMMANDS}


@pytest.mark.parametrize(
    ("command", "python_name", "expected"),
    [
        ("fit", "confounds", "--confound"),
        ("fit", "confounds=['age', 'sex']", "--confound age --confound sex"),
        ("fit", "keep_rows=True", "--keep-rows"),
        ("fit", "site='none'", "--site none"),
        ("fit", "where='age > 60'", "--where 'age > 60'"),
        ("fit", "folds=5", "--folds 5"),
        ("fit", "folds=N", "--folds N"),
        ("vbm", "icv=False", "--no-icv"),
        ("vbm", "target", "--target"),
        ("warp", "target", "--to"),
        ("ingest", "source", "INPUT"),
        ("predict", "confounds", "--confound"),
        ("fit", "Study.status", "megamorph status"),
        ("fit", "Model.calibrate", "megamorph calibrate"),
        ("harmonise", "Study.fit(harmonise=True, out=...)", "megamorph fit --harmonise --out"),
        ("merge", "Study.export('features')", "megamorph export features"),
    ],
)
def test_python_names_become_flags_and_commands(command, python_name, expected):
    translator = MessageTranslator(FIELDS_BY_COMMAND, command)
    assert translator.translate(f"See `{python_name}`, or `{python_name}`.") == f"See `{expected}`, or `{expected}`."


@pytest.mark.parametrize(
    "message",
    ["`height`", "`Study.quality`", "`Study.fit(colour=1)`", "`Study.fit(((1)`", "`megamorph run`", "site", "`site"],
)
def test_unknown_names_are_unchanged(message):
    assert MessageTranslator(FIELDS_BY_COMMAND, "fit").translate(message) == message


def test_backticks_in_user_input_are_unchanged():
    translator = MessageTranslator(FIELDS_BY_COMMAND, "fit", user_text="`site` == A")
    assert translator.translate("`site` == A, in `where`") == "`site` == A, in `--where`"
