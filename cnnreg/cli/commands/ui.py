"""`cnnreg ui`."""

import click

from cnnreg.addresses import Address
from cnnreg.cli.options import device_option, option, registry_option
from cnnreg.errors import UnavailableError

USUAL_PORT = 8000


@click.command()
@option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"The console's port.  [default: {USUAL_PORT}, or any if that is taken]",
)
@registry_option
@device_option
def ui(port: int | None, location: str | None, device: str) -> None:
    """Browse the registry and try its models, in a web page.

    It serves this machine only, until Ctrl-C. For others, see `cnnreg serve --http`.
    """
    from cnnreg.registry import Registry
    from cnnreg.service.inference.devices import choose_devices, usable_cores
    from cnnreg.service.requests.access import Security
    from cnnreg.service.rpc import logs, supervisor
    from cnnreg.service.rpc.connections import bind
    from cnnreg.service.rpc.settings import HttpSettings, Settings

    any_port = Address("127.0.0.1", 0)
    address = any_port._replace(port=USUAL_PORT if port is None else port)
    try:
        bind(address, "--port").close()
    except UnavailableError:
        if port is not None:
            raise
        address = any_port
    settings = Settings(
        registry=Registry(location),
        references=(),
        listen=any_port,
        http=HttpSettings(address),
        devices=tuple(choose_devices(device)[:1]),
        cores=usable_cores(),
        frontends=1,
        memory_budget=None,
        security=Security(),
        log_level="warning",
    )
    logs.start_logging(settings.log_level)
    supervisor.serve(settings, lambda ready, _: click.echo(f"The console is at {ready.url}"))
