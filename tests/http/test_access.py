"""Tokens, certificates, probes, and other sites' pages."""

import ssl

import httpx
import pytest
import tritonclient.http as triton

from cnnreg.addresses import Address
from cnnreg.service.http.errors import ForbiddenError
from cnnreg.service.http.sites import SiteGuard
from cnnreg.service.rpc.settings import HttpSettings
from tests.http.support import CLASSIFY, PHOTO
from tests.serving import TOKEN, Server, make_keys
from tests.support import cnnreg

APP = "https://app.example.test"
BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def guarded(models, keys):
    """Makes clients of a server that has every guard on."""

    def client(party=None, **headers):
        context = ssl.create_default_context(cafile=keys / "server.pem")
        if party:
            context.load_cert_chain(keys / f"{party}.pem", keys / f"{party}.key")
        return httpx.Client(base_url=server.url, verify=context, headers=headers, timeout=120)

    options = [
        *("--http", "127.0.0.1:0", "--allow-origin", f"{APP}:443/", "--allow-host", "Models.example.test"),
        *("--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"),
        *("--client-ca", keys / "client.pem", "--token-file", keys / "token"),
    ]
    with Server(models, *options) as server:
        yield client
        with client() as idle:
            idle.get("/health/live")
            server.process.terminate()
            assert server.process.wait(20) == 0  # well before the drain's limit


def test_a_call_needs_the_token_and_a_certificate(guarded):
    assert guarded("client", **BEARER).post(CLASSIFY, content=PHOTO).json()["results"][0]["top"]
    for client in (guarded("client"), guarded("client", authorization="Bearer wrong"), guarded(**BEARER)):
        response = client.post(CLASSIFY, content=PHOTO)
        assert (response.status_code, response.json()["kind"]) == (401, "AccessError")
    with pytest.raises(httpx.TransportError):
        guarded("stranger", **BEARER).get("/v1/models")


def test_only_probes_are_open_and_they_take_any_host(guarded):
    anybody, open_paths = guarded(), set()
    for path, methods in anybody.get("/openapi.json").json()["paths"].items():
        for method in methods:
            if (
                anybody.request(method, path.format(reference="tiny", name="tiny", version=1)).status_code
                != 401
            ):
                open_paths.add(path)
    assert open_paths == {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"}
    assert {anybody.get(path, headers={"host": "10.1.2.3:8000"}).status_code for path in open_paths} == {200}


def test_tritons_client_connects_as_documented(guarded, keys):
    context = ssl.create_default_context(cafile=keys / "server.pem")
    context.load_cert_chain(keys / "client.pem", keys / "client.key")
    address = guarded().base_url.netloc.decode()
    with triton.InferenceServerClient(address, ssl=True, ssl_context_factory=lambda: context) as client:
        assert client.get_model_metadata("tiny", headers=BEARER)["versions"] == ["2"]


def test_an_allowed_site_gets_cors_and_an_allowed_name_gets_in(guarded):
    client, asking = guarded("client"), {"access-control-request-method": "POST"}
    allowed = client.options(CLASSIFY, headers={"origin": APP, **asking})
    assert allowed.headers["access-control-allow-origin"] == APP
    response = client.post(CLASSIFY, content=PHOTO, headers={"origin": APP, **BEARER})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, APP)
    assert client.post(CLASSIFY, content=PHOTO, headers={"origin": APP + ".x", **BEARER}).status_code == 403
    assert client.get("/v1/models", headers={"host": "models.example.test", **BEARER}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": APP},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.example.test:8000", "origin": "http://rebound.example.test:8000"},
        {"host": "localhost.example.test"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
    ],
)
def test_another_sites_page_cannot_use_a_server_on_loopback(http, server, headers):
    for response in (
        http.post(CLASSIFY, content=PHOTO, headers=headers),
        http.get("/v1/models", headers=headers),
    ):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert http.get("/v1/models", headers={"origin": server.url}).status_code == 200


def test_the_names_that_an_open_server_answers_to():
    """Only the check runs: nothing listens."""
    settings = HttpSettings(Address("0.0.0.0", 1))
    guard = SiteGuard(settings, has_credentials=False)
    for host in (b"10.1.2.3:8000", b"[fd00::1]:80", b"cnnreg:8000", b"cnnreg.ml.svc.cluster.local"):
        guard.check({b"host": host})
    with pytest.raises(ForbiddenError, match="--allow-host"):
        guard.check({b"host": b"example.test"})
    SiteGuard(settings, has_credentials=True).check({b"host": b"example.test"})


def test_the_command_refuses_unsafe_or_unusable_settings(server):
    for arguments, code, message in [
        (["--http", "0.0.0.0:0"], 2, "--insecure"),
        (["--allow-origin", "example.test"], 2, "https://"),
        (["--http", server.url.removeprefix("http://")], 1, "choose another with --http"),
    ]:
        assert message in cnnreg("serve", "--listen", "0", *arguments, expect=code, timeout=120).stderr
