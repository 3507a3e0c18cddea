"""The `cnnreg` program."""

import atexit
import gc
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator

import click

from cnnreg.cli import commands
from cnnreg.cli.output import printable
from cnnreg.errors import CnnregError

INTERRUPTED = 130
CLEAN_UP_SECONDS = 5


def _subcommands() -> Iterator[click.Command]:
    for found in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        yield from (member for member in members if isinstance(member, click.Command))


@click.group(commands=list(_subcommands()), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cnnreg")
def cli() -> None:
    """Export, version and serve the classic CNNs.

    Every option can be set in the environment too: --registry is CNNREG_REGISTRY.
    """


def _interrupt(*_: object) -> None:
    """Ctrl-C, pressed again until the program ends.

    Python loses one that lands in a finaliser. One that lands as a future or a queue takes its lock leaves
    that lock held, and the clean-up would wait for ever.
    """
    signal.signal(signal.SIGALRM, _interrupt)
    signal.alarm(CLEAN_UP_SECONDS)
    raise KeyboardInterrupt


def main() -> None:
    atexit.register(gc.freeze)  # or Python would spend a tenth of a short command on its last collections
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, _interrupt)
    try:
        sys.exit(cli(prog_name="cnnreg", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        # All that remains is for Python to wait for threads, which is no place to interrupt it.
        signal.signal(signal.SIGALRM, lambda *_: os._exit(INTERRUPTED))
        atexit.register(signal.alarm, 0)
        sys.exit(INTERRUPTED)
    except ModuleNotFoundError as error:
        if error.name not in ("matplotlib", "pyarrow", "scipy", "torch"):
            raise
        sys.exit(f"Error: this needs {error.name}, which the CPU serving image lacks; use the full image")
    except (CnnregError, OSError) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(error.exit_code if isinstance(error, CnnregError) else 1)
