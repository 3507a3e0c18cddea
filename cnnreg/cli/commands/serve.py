from pathlib import Path

import click

from cnnreg.addresses import DEFAULT_ADDRESS, Address
from cnnreg.cli.models import open_registry_with
from cnnreg.cli.options import device_option, option, registry_option
from cnnreg.cli.remote import FILE, read_token, token_file_option, token_option

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("references", metavar="[REF…]", nargs=-1)
@option("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="Port 0 takes any free port.")
@registry_option
@device_option
@option(
    "--memory", type=_COUNT, metavar="MIB", help="For models, on each device.  [default: 4096; 75% of a GPU]"
)
@option("--cores", type=_COUNT, metavar="N", help="CPU cores to use.  [default: all]")
@option(
    "--frontends", type=_COUNT, metavar="N", help="Processes that speak gRPC.  [default: to suit the devices]"
)
@option("--tls-cert", type=FILE, help="The server's certificate chain (PEM).")
@option("--tls-key", type=FILE, help="Its private key (PEM).")
@option("--client-ca", type=FILE, help="Accept only clients with a certificate from this authority.")
@token_option
@token_file_option
@option("--insecure", is_flag=True, help="Allow other machines without TLS and credentials.")
@option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here.  [default: off]")
@option(
    "--hang-timeout", type=_COUNT, default=20, metavar="SECONDS", help="Replace a process that hangs so long."
)
@option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def serve(
    references: tuple[str, ...],
    listen: str,
    location: str | None,
    device: str,
    memory: int | None,
    cores: int | None,
    frontends: int | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    client_ca: Path | None,
    token: str | None,
    token_file: Path | None,
    insecure: bool,
    metrics: str | None,
    hang_timeout: int,
    log_level: str,
) -> None:
    """Serve the registry's models over gRPC.

    With references, serve only those, and load them before reporting ready.
    A catalogue network that the registry lacks is exported first.
    """
    from cnnreg.registry.references import members
    from cnnreg.service.inference.devices import choose_devices, usable_cores
    from cnnreg.service.requests.access import Security
    from cnnreg.service.rpc import logs, supervisor
    from cnnreg.service.rpc.settings import Settings

    security = Security(tls_cert, tls_key, client_ca, read_token(token, token_file), insecure)
    security.check(Address.parse(listen))
    supervisor.claim(Address.parse(listen), "--listen")  # before an export, not after it
    devices, cores = choose_devices(device), cores or usable_cores()
    settings = Settings(
        registry=open_registry_with(location, *references),
        references=tuple(member for reference in references for member in members(reference)),
        listen=Address.parse(listen),
        devices=tuple(devices),
        cores=cores,
        frontends=frontends or supervisor.frontends_for(devices, cores),
        memory_budget=memory and memory * 2**20,
        security=security,
        metrics=Address.parse(metrics) if metrics else None,
        log_level=log_level,
        hang_seconds=hang_timeout,
    )

    def announce(settings: Settings, devices: list[str]) -> None:
        models = ", ".join(settings.references) or "every model in the registry"
        metrics = f", with metrics on {settings.metrics}" if settings.metrics else ""
        click.echo(f"Serving {models} on {settings.listen} using {', '.join(devices)}{metrics}")

    logs.start_logging(log_level)
    supervisor.serve(settings, announce)
