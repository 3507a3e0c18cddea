import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from cnnreg import Client
from cnnreg.addresses import Address
from cnnreg.errors import AccessError, UnavailableError, UsageError
from cnnreg.service.requests.access import Security
from tests.serving import TOKEN, Server, make_keys
from tests.support import cnnreg, picture


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("keys"))


def tls(keys):
    return ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]


def test_a_token_guards_everything_but_health(models, keys, tmp_path):
    with Server(models, *tls(keys), "--token-file", keys / "token", "--log-level", "debug") as server:
        picture().save(tmp_path / "a.png")
        credentials = ["--tls-ca", keys / "server.pem", "--token-file", keys / "token"]
        assert (
            "tiny:2"
            in cnnreg("classify", "tiny", tmp_path / "a.png", "--server", server.address, *credentials).stdout
        )
        for token in (None, "wrong", TOKEN[:-1]):
            with (
                Client(server.address, ca=keys / "server.pem", token=token) as client,
                pytest.raises(AccessError),
            ):
                client.classify("tiny", picture())
        with Client(server.address, token=TOKEN, patience=0) as plain, pytest.raises(UnavailableError):
            plain.models()

        trust = grpc.ssl_channel_credentials((keys / "server.pem").read_bytes())
        with grpc.secure_channel(server.address, trust) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                ProtoReflectionDescriptorDatabase(channel).get_services()
        assert server.events("call")
        assert TOKEN not in server.log + str([child.cmdline() for child in server.children()])


def test_client_certificates(models, keys):
    def connect(party):
        identity = {"certificate": keys / f"{party}.pem", "key": keys / f"{party}.key"} if party else {}
        return Client(server.address, ca=keys / "server.pem", patience=0, **identity)

    with Server(models, *tls(keys), "--client-ca", keys / "client.pem") as server:
        with connect("client") as client:
            assert client.classify("tiny", picture())[0].top
        for party in ("stranger", None):
            with connect(party) as client, pytest.raises(UnavailableError):
                client.models()


@pytest.mark.parametrize("listen", ["0.0.0.0:1", "[::]:1", "example.test:1"])
def test_another_address_needs_tls_and_credentials(keys, listen):
    """Only the check runs: nothing listens on these."""
    identity, address = (
        {"certificate": keys / "server.pem", "key": keys / "server.key"},
        Address.parse(listen),
    )
    for security in (Security(), Security(token=TOKEN), Security(**identity)):
        with pytest.raises(UsageError, match="--insecure"):
            security.check(address)
    Security(insecure=True).check(address)
    Security(**identity, token=TOKEN).check(address)
    Security(**identity, client_ca=keys / "client.pem").check(address)


def test_the_command_refuses_unsafe_or_unusable_settings(keys, tmp_path):
    (tmp_path / "empty").touch()
    for arguments, message in [
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--token-file", tmp_path / "empty"], "not empty"),
        (["--tls-cert", keys / "server.pem", "--tls-key", keys / "client.key"], "fits the certificate"),
    ]:
        assert message in cnnreg("serve", *arguments, expect=2, timeout=60).stderr


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("50051", "127.0.0.1:50051"),
        (":1", "127.0.0.1:1"),
        (" localhost:2 ", "localhost:2"),
        ("[::1]:3", "[::1]:3"),
    ],
)
def test_loopback_addresses_as_people_type_them(text, parsed):
    assert (str(Address.parse(text)), Address.parse(text).is_loopback) == (parsed, True)
