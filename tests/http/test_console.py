"""What the server gives the console. `test_browser` drives the page itself."""

import re

import httpx

from cnnreg import Registry
from cnnreg.registry import aliases, history
from cnnreg.registry.references import Reference
from cnnreg.service.http.console.browsing import MAX_EVENTS
from tests.http.support import CLASSIFY, PHOTO, register_child
from tests.serving import Server, eventually
from tests.support import cnnreg, register_tiny


def test_the_page_is_served_with_a_strict_policy_and_nothing_else_is(http):
    page = http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    for path in re.findall(r'(?:src|href)="([^#"][^"]*)"', page.text):
        assert http.get(f"/{path}").status_code == 200
    for path in ("/console/%2e%2e/files.py", "/console/js"):
        assert http.get(path).status_code == 404


def test_the_views_of_ten_crop_are_the_centre_and_the_corners(http):
    views = http.post("/console/api/versions/tiny/views?tta=ten-crop", content=PHOTO).json()
    assert (views["width"], views["height"], len(views["windows"])) == (64, 48, 10)
    on_canvas = [
        (round(x0 * 53), round(y0 * 40), round(x1 * 53), round(y1 * 40))
        for x0, y0, x1, y1 in views["windows"]
    ]
    assert on_canvas[0] == (10, 4, 42, 36)
    assert {(0, 0, 32, 32), (21, 0, 53, 32), (0, 8, 32, 40), (21, 8, 53, 40)} < set(on_canvas)


def test_live_figures_are_those_of_the_metrics(http, server):
    http.post(CLASSIFY, content=PHOTO)
    images = server.metric("cnnreg_images_total")
    eventually(lambda: http.get("/console/api/live").json()["activity"]["images"] == images)
    activity = http.get("/console/api/live").json()["activity"]
    assert activity["batch_sizes"]["+Inf"] == server.metric("cnnreg_batch_size_count", stage="network")
    assert 50 * 2**20 < activity["memory"] < server.memory()


def test_it_shows_only_what_the_server_exposes(tmp_path):
    registry = Registry(tmp_path)
    first, second, secret = (register_tiny(registry, name) for name in ("tiny", "tiny", "secret"))
    for name, parent in (("child", second), ("hidden", second), ("child", secret)):
        register_child(registry, name, parent)
    aliases.move(registry, "tiny@prod", 1, note="about the first")
    aliases.record_gate(registry, "tiny@prod", first, second, {"current": "tiny:1"}, None)
    aliases.move(registry, "tiny@prod", 2)
    with registry.database.writing() as connection:
        for _ in range(MAX_EVENTS):
            history.record(connection, Reference("tiny"), "note", None, 1, "about the first")
    with (
        Server(registry, "tiny@prod", "child", "--http", "127.0.0.1:0") as server,
        httpx.Client(base_url=f"{server.url}/console/api", verify=False, timeout=120) as http,
    ):
        listed = {each["name"]: each["numbers"] for each in http.get("models").json()}
        assert listed == {"child": [1, 2], "tiny": [2]}
        assert [each["action"] for each in http.get("models/tiny").json()["history"]] == ["register"]
        version = http.get("versions/tiny:2").json()
        assert (version["children"], version["attachments"]) == (["child:1"], [])
        assert (version["has_prod"], http.get("versions/child:1").json()["has_prod"]) == (True, False)
        assert [http.get(f"versions/child:{at}").json()["parent"] for at in (1, 2)] == ["tiny:2", None]
        for path in ("models/secret", "versions/secret:1", "versions/tiny:1"):
            assert http.get(path).status_code == 404


def test_ui_reports_a_port_that_is_taken(server):
    port = server.url.rpartition(":")[2]
    assert "choose another with --port" in cnnreg("ui", "--port", port, expect=1, timeout=120).stderr
