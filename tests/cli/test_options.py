import inspect
from pathlib import Path

import pytest
import typer

import megamorph
from megamorph.cli.app import create_app
from megamorph.cli.commands import COMMANDS

# One line for each command of version 0.1.0: its name, its arguments in order, and its flags.
RELEASED_COMMANDS = Path(__file__).with_name("commands-0.1.0.txt").read_text().splitlines()
# The options that say where a command runs or what it does with its result.
CLI_ONLY_OPTIONS = {"study", "workers", "scheduler", "out", "overwrite"}


@pytest.mark.parametrize("line", RELEASED_COMMANDS, ids=lambda line: line.split()[0])
def test_released_arguments_and_flags_exist(line):
    name, *words = line.split()
    parameters = typer.main.get_command(create_app()).commands[name].params
    arguments = [parameter.metavar for parameter in parameters if parameter.param_type_name == "argument"]
    flags = {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert arguments == [word for word in words if not word.startswith("--")]
    assert flags >= {word for word in words if word.startswith("--")}


@pytest.mark.parametrize(
    "command", [command for command in COMMANDS if hasattr(megamorph.Study, command.name)], ids=lambda item: item.name
)
def test_command_options_are_method_parameters(command):
    method_parameters = inspect.signature(getattr(megamorph.Study, command.name)).parameters
    assert {field.name for field in command.fields} - CLI_ONLY_OPTIONS <= method_parameters.keys()


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_lists_options_without_python_names(command, cli):
    result = cli(command.name, "--help")
    assert result.exit_code == 0
    assert all(field.flag in result.stdout for field in command.fields if not field.option.is_argument)
    assert "Study." not in result.stdout


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("vbm study --target age", "--out"),
        ("fit study", "--target"),
        ("fit study --target age --folds five", "--folds"),
        ("segment study --workers 0", "--workers"),
        ("fit study --target age --target sex", "`fit` takes one --target"),
        ("fit study --target age --region 1", "`--region` has no effect without `--atlas`"),
    ],
)
def test_invalid_options_exit_with_status_2(cli, monkeypatch, tmp_path, command_line, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*command_line.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
