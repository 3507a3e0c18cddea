"""`cnnreg serve`."""

import re
from dataclasses import replace
from pathlib import Path

import click

from cnnreg.addresses import DEFAULT_ADDRESS, Address
from cnnreg.cli.models import open_registry_with
from cnnreg.cli.options import device_option, option, registry_option
from cnnreg.cli.remote import FILE, read_token, token_file_option, token_option

_COUNT = click.IntRange(min=1)


def _parse_hosts(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> tuple[str, ...]:
    hosts = tuple(" ".join(given).replace(",", " ").lower().split())
    for host in hosts:
        if not re.fullmatch(r"\*|[a-z0-9._-]+", host):
            raise click.BadParameter(f"{host!r} is not a host name, such as models.example.com")
    return hosts


def _parse_origins(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> tuple[str, ...]:
    """As browsers write them: with no final slash, and without the scheme's usual port."""
    origins = [origin.rstrip("/") for origin in " ".join(given).replace(",", " ").lower().split()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z-]+://[^/*]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin, such as https://app.example.com")
    return tuple(each.removesuffix(":443" if each.startswith("https:") else ":80") for each in origins)


@click.command()
@click.argument("references", metavar="[REF…]", nargs=-1)
@option("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="Port 0 takes any free port.")
@option("--http", metavar="HOST:PORT", help="Also serve HTTP and the console here.  [default: off]")
@option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    callback=_parse_hosts,
    help="A further name by which HTTP clients may reach this server.",
)
@option(
    "--allow-origin",
    multiple=True,
    metavar="URL",
    callback=_parse_origins,
    help="Let pages of this other site call over HTTP (CORS).",
)
@registry_option
@device_option
@option(
    "--memory", type=_COUNT, metavar="MIB", help="For models, on each device.  [default: 4096; 75% of a GPU]"
)
@option("--cores", type=_COUNT, metavar="N", help="CPU cores to use.  [default: all]")
@option(
    "--frontends", type=_COUNT, metavar="N", help="Processes that take calls.  [default: to suit the devices]"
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
    http: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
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
    """Serve the registry's models over gRPC, and with --http over HTTP too.

    With references, serve only those, and load them before reporting ready.
    A catalogue network that the registry lacks is exported first.
    """
    from cnnreg.registry import Registry
    from cnnreg.registry.references import members
    from cnnreg.service.inference.devices import choose_devices, usable_cores
    from cnnreg.service.requests.access import Security
    from cnnreg.service.rpc import logs, supervisor
    from cnnreg.service.rpc.settings import HttpSettings, Settings

    security = Security(tls_cert, tls_key, client_ca, read_token(token, token_file), insecure)
    for address in filter(None, (listen, http)):
        security.check(Address.parse(address))
    devices, cores = choose_devices(device), cores or usable_cores()
    settings = Settings(
        registry=Registry(location),
        references=tuple(member for reference in references for member in members(reference)),
        listen=Address.parse(listen),
        devices=tuple(devices),
        cores=cores,
        frontends=frontends or supervisor.frontends_for(devices, cores),
        memory_budget=memory and memory * 2**20,
        security=security,
        http=HttpSettings(Address.parse(http), allow_host, allow_origin) if http else None,
        metrics=Address.parse(metrics) if metrics else None,
        log_level=log_level,
        hang_seconds=hang_timeout,
    )
    supervisor.claim(settings)  # before an export, not after it
    settings = replace(settings, registry=open_registry_with(location, *references))

    def announce(settings: Settings, devices: list[str]) -> None:
        models = ", ".join(settings.references) or "every model in the registry"
        metrics = f", with metrics on {settings.metrics}" if settings.metrics else ""
        web = f"; HTTP and the console are at {settings.url}" if settings.http else ""
        click.echo(f"Serving {models} on {settings.listen} using {', '.join(devices)}{metrics}{web}")

    logs.start_logging(log_level)
    supervisor.serve(settings, announce)
