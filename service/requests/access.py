"""Who may call: TLS, client certificates and a bearer token, alike for every protocol."""

import hmac
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from cnnreg.addresses import Address
from cnnreg.errors import AccessError, UsageError


@dataclass(frozen=True)
class Security:
    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    def check(self, listen: Address) -> None:
        """Refuse a set-up that is open to the network by accident, or that no client could use."""
        if bool(self.certificate) != bool(self.key):
            raise UsageError("--tls-cert and --tls-key go together")
        if self.client_ca and not self.certificate:
            raise UsageError("--client-ca needs --tls-cert and --tls-key")
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise UsageError("the token must be ASCII letters, digits and punctuation, and not empty")
        guarded = self.certificate and (self.token or self.client_ca)
        if not (listen.is_loopback or guarded or self.insecure):
            raise UsageError(
                f"{listen} is open to other machines, so it needs TLS (--tls-cert and --tls-key) with "
                "--token-file or --client-ca; or pass --insecure"
            )
        if self.certificate:
            try:  # gRPC would report only that it failed to bind
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.client_ca)
                context.load_cert_chain(self.certificate, self.key, password="")
            except ssl.SSLError as error:
                raise UsageError(
                    f"the TLS files must be PEM, with an unencrypted key that fits the certificate: {error}"
                ) from error

    def authorize(self, header: str) -> None:
        """Check a call's `authorization` header."""
        scheme, _, token = header.partition(" ")
        if self.token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self.token.encode())
        ):
            raise AccessError("send the server's token as 'authorization: Bearer TOKEN'")
