"""The options for talking to a server."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cnnreg.cli.options import option
from cnnreg.errors import UsageError

if TYPE_CHECKING:
    from cnnreg.client import Client

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

token_option = option("--token", help="A bearer token. Other users can see arguments: prefer CNNREG_TOKEN.")
token_file_option = option("--token-file", type=FILE, help="A file that holds the token.")


def read_token(token: str | None, file: Path | None) -> str | None:
    if token and file:
        raise UsageError("give --token or --token-file, not both")
    return file.read_text("utf-8-sig", errors="replace").strip() if file else token


def client_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --server and its credentials. The command gets `client`, which is None without a server."""

    @option("--server", metavar="HOST:PORT", help="Ask this server.  [default: compute here]")
    @token_option
    @token_file_option
    @option(
        "--tls/--no-tls",
        default=None,
        help="Use TLS.  [default: with a certificate, or a token off loopback]",
    )
    @option("--tls-ca", type=FILE, help="Trust this certificate authority.")
    @option("--client-cert", type=FILE, help="A client certificate.")
    @option("--client-key", type=FILE, help="Its private key.")
    @wraps(command)
    def with_client(server: str | None, token: str | None, token_file: Path | None, **options: Any) -> None:
        names = {"tls": "tls", "ca": "tls_ca", "certificate": "client_cert", "key": "client_key"}
        security = {argument: options.pop(name) for argument, name in names.items()}
        if server is None:
            return command(client=None, **options)
        with _connect(server, token=read_token(token, token_file), **security) as client:
            return command(client=client, **options)

    return with_client


def _connect(server: str, **security: Any) -> Client:
    from cnnreg.client import Client

    return Client(server, **security)
