"""An image that kills a worker."""

import os

from cnnreg import Client
from tests.images.hazards import CRASHING_PATH, killer
from tests.serving import Server
from tests.support import encode, picture


def test_retries_stop_killing_the_worker_and_the_image_gets_its_own_error(models):
    environment, photos = os.environ | {"PYTHONPATH": CRASHING_PATH}, [encode(picture()), killer()]
    with (
        Server(models, "--metrics", "127.0.0.1:0", env=environment) as server,
        Client(server.address, patience=20) as client,
    ):
        client.classify("tiny", photos[0])
        for _ in range(3):
            good, bad = client.classify("tiny", photos)
            assert good.top
            assert "killed the process" in bad.error
        assert server.metric("cnnreg_restarts_total") == 2
