import hashlib
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler

import pytest

from cnnreg.converters.download import fetch
from cnnreg.converters.published import HUB, PublishedFile
from cnnreg.errors import IntegrityError, UnavailableError, UsageError
from tests.converters.stand_in import web_server

pytestmark = pytest.mark.usefixtures("empty_caches")

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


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


def test_the_hub_is_reached_through_hf_endpoint_and_its_redirect(site, monkeypatch):
    class Redirects(SimpleHTTPRequestHandler):
        def send_error(self, *_):
            self.send_response(302)
            self.send_header("Location", "/w.pth")
            self.end_headers()

    with web_server(site, Redirects) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        _, path, _ = fetch([PublishedFile("w.safetensors", f"{HUB}/a/b/resolve/c/d", SHA256)])
    assert (server.requests, path.read_bytes()) == (["/a/b/resolve/c/d", "/w.pth"], CONTENT)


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
