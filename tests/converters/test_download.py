import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler

import pytest

from cnnreg.converters import download
from cnnreg.converters.download import fetch
from cnnreg.converters.published import PUBLISHED, HubFile, PublishedFile
from cnnreg.errors import IntegrityError, UnavailableError, UsageError
from tests.converters.stand_in import web_server

pytestmark = pytest.mark.usefixtures("empty_caches")

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(download, "FIRST_PAUSE_S", 0.001)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "w.pth").write_bytes(CONTENT)
    return tmp_path / "site"


@pytest.fixture
def server(site):
    with web_server(site) as server:
        yield server


def published(server, filename="w.pth", sha256=SHA256[:8]):
    return [PublishedFile(filename, f"{server.url}/{filename}", sha256)]


def left_in_cache(tmp_path):
    return [path.name for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"]


def test_a_file_is_downloaded_once_with_progress_on_standard_error(server, capsys):
    with ThreadPoolExecutor(4) as pool:
        [(_, path, sha256)] = set(pool.map(fetch, [published(server)] * 4))
    assert (path.read_bytes(), sha256, server.requests) == (CONTENT, SHA256, ["/w.pth"])
    printed = capsys.readouterr()
    assert (printed.out, "100%" in printed.err) == ("", True)


def test_a_damaged_copy_in_the_cache_is_downloaded_again(server):
    _, path, _ = fetch(published(server))
    path.write_bytes(CONTENT[:-1])
    assert fetch(published(server))[1].read_bytes() == CONTENT


def test_other_bytes_are_refused_and_not_kept(server, tmp_path):
    with pytest.raises(IntegrityError, match=f"starts {SHA256[:8]}, not 00000000"):
        fetch(published(server, sha256="0" * 64))
    assert left_in_cache(tmp_path) == []


def test_a_download_that_breaks_off_is_not_kept(site, tmp_path):
    class BreaksOff(SimpleHTTPRequestHandler):
        def copyfile(self, source, sink):
            sink.write(source.read(1000))

    with web_server(site, BreaksOff) as server, pytest.raises(UnavailableError, match=server.url):
        fetch(published(server))
    assert left_in_cache(tmp_path) == []


def faulty(*faults):
    """A handler that takes ranges. Its first downloads get these statuses, or are "cut" after 100 kB."""
    remaining = list(faults)

    class Faulty(SimpleHTTPRequestHandler):
        starts, tokens = [], set()

        def do_GET(self):
            fault = remaining.pop(0) if remaining and self.command == "GET" else None
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
            self.starts.append(start)
            self.tokens.add(self.headers.get("Authorization"))
            status = 416 if start >= len(CONTENT) else 206 if start else 200
            self.send_response(fault if isinstance(fault, int) else status)
            self.send_header("Content-Length", str(len(CONTENT[start:])))
            self.send_header("ETag", SHA256)
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(CONTENT[start:][: 100_000 if fault == "cut" else None])

        do_HEAD = do_GET

    return Faulty


def test_passing_faults_are_retried_and_a_cut_download_is_resumed(site):
    with web_server(site, handler := faulty(408, "cut", 429, 503)) as server:
        assert fetch(published(server))[1].read_bytes() == CONTENT
    assert handler.starts == [0, 0, 100_000, 100_000, 100_000]


@pytest.mark.parametrize(
    ("left", "starts"), [(CONTENT[:9], [9]), (CONTENT, [len(CONTENT)]), (b"other", [5, 0])], ids=len
)
def test_what_a_killed_download_left_is_used_if_it_is_sound(site, tmp_path, left, starts):
    (folder := tmp_path / "cache" / ".w.pth.download").mkdir(parents=True)
    (folder / "w.pth").write_bytes(left)
    with web_server(site, handler := faulty()) as server:
        assert fetch(published(server))[1].read_bytes() == CONTENT
    assert (handler.starts, left_in_cache(tmp_path)) == (starts, ["w.pth"])


@pytest.mark.parametrize(
    "faults", [[404], [500] * download.ATTEMPTS, []], ids=["absent", "broken", "altered"]
)
def test_the_second_source_is_used_if_the_first_fails(site, server, faults):
    with web_server(site, faulty(*faults)) as first:
        file, path, _ = fetch(published(first, "first.pth", SHA256 if faults else "0") + published(server))
    assert (file.filename, path.read_bytes(), len(first.requests)) == ("w.pth", CONTENT, len(faults) or 1)


@pytest.fixture
def fetch_from_hub(server, tmp_path):
    """In another process, as the hub's client reads its settings once. `server` is the second source."""

    def run(hub, **settings):
        files = [
            PublishedFile("w.safetensors", "unused", SHA256, HubFile("a/b", COMMIT, "model.safetensors")),
            *published(server),
        ]
        script = (
            "from cnnreg.converters.download import fetch\n"
            f"from cnnreg.converters.published import HubFile, PublishedFile\nprint(fetch({files})[1])"
        )
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(
            [sys.executable, "-c", script], env=others | own | settings, capture_output=True, text=True
        )
        return (done.stdout or done.stderr).splitlines()[-1]

    return run


@pytest.mark.parametrize("fault", [408, 429, 503, "cut"])
def test_the_hub_gets_the_token_and_another_try(site, tmp_path, fetch_from_hub, fault):
    with web_server(site, handler := faulty(fault)) as hub:
        assert fetch_from_hub(hub, HF_TOKEN="hf_dummy") == str(tmp_path / "cache" / "w.safetensors")
    assert set(hub.requests) == {f"/a/b/resolve/{COMMIT}/model.safetensors"}
    assert (handler.tokens, left_in_cache(tmp_path)) == ({"Bearer hf_dummy"}, ["w.safetensors"])


def test_what_the_hub_lacks_comes_from_the_second_source(site, tmp_path, fetch_from_hub):
    with web_server(site) as hub:
        assert fetch_from_hub(hub) == str(tmp_path / "cache" / "w.pth")


def test_offline_nothing_is_downloaded_and_the_hubs_cache_is_used(server, tmp_path, fetch_from_hub):
    assert "HF_HUB_OFFLINE forbids" in fetch_from_hub(server, HF_HUB_OFFLINE="1")
    (folder := tmp_path / "hf" / "hub" / "models--a--b" / "snapshots" / COMMIT).mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(CONTENT)
    assert fetch_from_hub(server, HF_HUB_OFFLINE="1") == str(folder / "model.safetensors")
    assert server.requests == []


def test_alexnet_is_checked_against_its_whole_hash():
    (file,) = PUBLISHED["alexnet"]
    assert (file.filename, file.matches("7be5be79" + "0" * 56)) == ("alexnet-owt-7be5be79.pth", False)


def test_a_mirror_may_have_either_of_a_networks_files(server, site, monkeypatch):
    (site / "models").mkdir()
    (site / "w.pth").rename(site / "models" / "w.pth")
    monkeypatch.setenv("CNNREG_MIRROR", f"{server.url}/models/")
    file, _, _ = fetch(published(server, "w.safetensors") + published(server))
    assert (file.filename, server.requests) == ("w.pth", ["/models/w.safetensors", "/models/w.pth"])


def test_a_mirrors_password_is_not_shown(server):
    with pytest.raises(UnavailableError, match=rf"{server.url}/none.pth \(HTTP 404\)") as caught:
        fetch(published(server, "none.pth"), mirror=server.url.replace("//", "//me:secret@"))
    assert "secret" not in str(caught.value)


def test_a_mirror_that_is_no_address_is_refused(server):
    with pytest.raises(UsageError, match="--weights-cache"):
        fetch(published(server), mirror="/a/folder")


@pytest.mark.parametrize(
    ("content", "requests"), [(CONTENT, []), (b"other", ["/w.pth"])], ids=["same", "other"]
)
def test_torchs_own_copy_is_used_if_its_hash_matches(server, tmp_path, content, requests):
    (folder := tmp_path / "torch" / "hub" / "checkpoints").mkdir(parents=True)
    (folder / "w.pth").write_bytes(content)
    assert fetch(published(server))[1].read_bytes() == CONTENT
    assert server.requests == requests


def test_a_proxy_of_an_unknown_kind_is_named(server, monkeypatch):
    monkeypatch.setenv("all_proxy", server.url.replace("http://", "socks://me:secret@"))
    with pytest.raises(UnavailableError, match="proxy") as caught:
        fetch(published(server))
    assert "secret" not in str(caught.value)
