"""Making the model that a command names, where that is possible."""

import os
import subprocess
import sys
from typing import TYPE_CHECKING

import click

from cnnreg.cli.output import remark
from cnnreg.errors import NotFoundError

if TYPE_CHECKING:
    from cnnreg.registry import Registry


def open_registry_with(location: str | None, *references: str) -> Registry:
    """The registry, after exporting each catalogue network that is named and that it lacks."""
    from cnnreg.converters.catalogue import CATALOGUE
    from cnnreg.registry import Registry
    from cnnreg.registry.references import members

    registry = Registry(location)
    for name in (member for reference in references for member in members(reference)):
        try:
            registry.resolve(name)
        except NotFoundError:
            if name not in CATALOGUE:
                raise
            remark(f"The registry has no trained {name}; exporting it.")
            _export(location, name)
    return registry


def are_many(images: tuple[str, ...]) -> bool:
    """Whether they repay the second or so that a CPU takes to get a graph ready for load."""
    return len(images) > 100


def _export(location: str | None, network: str) -> None:
    """In a process of its own, or torch would stay in a server's memory for good."""
    unwanted = ("NAME", "WEIGHTS", "UNTRAINED", "LABELS", "SHORTCUT", "STRIDE_ON", "JSON", "NOTE")
    ignored = {f"CNNREG_{option}" for option in unwanted}
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    if location:
        environment["CNNREG_REGISTRY"] = location  # not an argument: it may hold a password
    command = [sys.executable, "-P", "-m", "cnnreg", "export", network]
    if code := subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=False).returncode:
        raise click.exceptions.Exit(code)
