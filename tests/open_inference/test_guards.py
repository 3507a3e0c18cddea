"""Both protocols are guarded alike."""

import subprocess

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.open_inference.support import FILES, images
from tests.serving import Server

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def guarded(triton_registry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    tls = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    with (
        Server(triton_registry, "tiny@next", "--token", TOKEN, *tls) as server,
        triton.InferenceServerClient(
            server.address, ssl=True, root_certificates=folder / "cert.pem"
        ) as client,
    ):
        yield client


def test_only_health_is_open(guarded):
    assert guarded.is_server_live()
    assert guarded.is_server_ready()
    for headers in (None, {"authorization": "Bearer wrong"}):
        for call, *arguments in [
            (guarded.get_server_metadata,),
            (guarded.get_model_repository_index,),
            (guarded.is_model_ready, "tiny"),
            (guarded.get_model_metadata, "tiny"),
            (guarded.get_model_config, "tiny"),
            (guarded.load_model, "tiny"),
            (guarded.infer, "tiny", [images(FILES[:1])]),
        ]:
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call(*arguments, headers=headers)
    errors = []
    guarded.start_stream(lambda result, error: errors.append(error))
    guarded.stop_stream()
    assert [error.status() for error in errors] == ["StatusCode.UNAUTHENTICATED"]


def test_the_token_opens_only_the_models_that_are_served(guarded):
    headers = {"authorization": f"Bearer {TOKEN}"}
    assert guarded.infer("tiny", [images(FILES[:1])], headers=headers).get_response().model_version == "2"
    index = guarded.get_model_repository_index(headers=headers)
    assert [(model.name, model.version) for model in index.models] == [("tiny", "2")]
    assert not guarded.is_model_ready("tiny", "1", headers=headers)
    with pytest.raises(InferenceServerException, match="not served here"):
        guarded.get_model_metadata("free", headers=headers)
