"""Every option has a variable, which commands share only where they mean the same by it."""

from collections import defaultdict

import click

from cnnreg.cli.commands.evaluate import evaluate
from cnnreg.cli.commands.ui import ui
from cnnreg.cli.main import cli

# Their help is worded for each command, and has been read to mean one thing.
WORDED_APART = {"CNNREG_KEEP_EPOCHS", "CNNREG_NAME", "CNNREG_TTA"}


def options(group):
    for command in group.commands.values():
        yield from (each for each in command.params if isinstance(each, click.Option))
        if isinstance(command, click.Group):
            yield from options(command)


def test_no_variable_has_two_types_or_meanings():
    types, meanings = defaultdict(set), defaultdict(set)
    for option in options(cli):
        assert option.envvar.startswith("CNNREG_")
        types[option.envvar].add((type(option.type), option.is_flag, option.multiple))
        meanings[option.envvar].add(option.help)
    assert [variable for variable in types if len(types[variable]) > 1] == []
    assert {variable for variable in meanings if len(meanings[variable]) > 1} == WORDED_APART


def test_the_port_that_compose_publishes_is_not_the_consoles(monkeypatch):
    monkeypatch.setenv("CNNREG_PORT", "50051")
    assert ui.make_context("ui", []).params["port"] is None


def test_a_flag_with_a_meaning_of_its_own_has_its_own_variable(monkeypatch):
    monkeypatch.setenv("CNNREG_BOXES", "boxes.csv")
    assert not evaluate.make_context("evaluate", ["model", "data"]).params["boxes"]
    monkeypatch.setenv("CNNREG_EVALUATE_BOXES", "1")
    context = evaluate.make_context("evaluate", ["model", "data"])
    assert context.params["boxes"]
    assert "CNNREG_EVALUATE_BOXES" in context.get_help()
