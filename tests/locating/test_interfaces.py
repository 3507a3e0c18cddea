"""The command, the call and both clients."""

import asyncio
import os

import msgspec
import numpy as np
import pytest
from PIL import Image

from cnnreg import AsyncClient, Client
from cnnreg.errors import NotFoundError, UsageError
from cnnreg.records import Box
from cnnreg.service.locating.drawing import destinations, draw
from cnnreg.service.locating.locator import Locator
from tests.locating.support import as_camera_saves, iou, scene
from tests.serving import Server
from tests.support import cnnreg, encode, json_lines

TRUTH = (190, 60, 290, 170)


@pytest.fixture(scope="module")
def server(registry):
    with Server(str(registry)) as server:
        yield server


@pytest.fixture
def photo(tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(as_camera_saves(scene((320, 200), ("red", TRUTH)), 6))
    return path


@pytest.mark.parametrize("options", [{}, {"top": 1}, {"threshold": 0.3}])
def test_both_clients_get_the_local_answer(registry, server, photo, options):
    images = [photo, b"junk", photo.with_name("lost.jpg"), *[scene((40, 90), ("blue", (5, 50, 35, 80)))] * 40]
    with Locator("spotter", registry=registry, scales=[32, 48], device="cpu") as locator:
        local = list(locator.locate(images, **options))
    assert [record.error is None for record in local[:4]] == [True, False, False, True]

    async def remotely():
        async with AsyncClient(server.address) as client:
            return await client.locate("spotter", images, scales=[32, 48], **options)

    with Client(server.address) as client:
        assert client.locate("spotter", images, scales=[32, 48], **options) == local
    assert asyncio.run(remotely()) == local


def test_a_bad_request_fails_as_a_whole(server, photo):
    with Client(server.address) as client:
        with pytest.raises(NotFoundError, match="spotter"):
            client.locate("nothing", photo)
        for model, options in [
            ("spotter+windows", {}),
            ("spotter", {"top": 1001}),
            ("spotter", {"threshold": float("nan")}),
            ("spotter", {"scales": [5000]}),
        ]:
            with pytest.raises(UsageError):
                client.locate(model, photo, **options)


def test_the_command_prints_the_same_here_and_through_a_server(registry, server, photo, tmp_path):
    arguments = ("locate", "spotter", photo, tmp_path / "lost.jpg", "--json", "--draw")
    here = cnnreg(*arguments, tmp_path / "here", "--registry", registry, "--device", "cpu", expect=3)
    there = cnnreg(*arguments, tmp_path / "there", "--server", server.address, expect=3)
    assert here.stdout == there.stdout
    found, lost = json_lines(here.stdout)
    assert list(found) == ["source", "model", "tta", "views", "boxes", "error"]
    assert list(found["boxes"][0]) == ["index", "label", "probability", "box"]
    assert iou(found["boxes"][0]["box"], TRUTH) > 0.8
    assert "can't be read" in lost["error"]

    expected = draw(photo.read_bytes(), msgspec.convert(found["boxes"], list[Box]))
    for folder in ("here", "there"):
        (picture,) = (tmp_path / folder).iterdir()
        with Image.open(picture) as saved:
            assert (picture.name, saved.size, saved.tobytes()) == (
                "photo.boxes.png",
                (320, 200),
                expected.tobytes(),
            )


def test_a_file_name_cannot_drive_the_terminal(server, photo):
    hostile = photo.rename(photo.with_name("a\x1b[2J.jpg"))
    done = cnnreg(
        "locate", "spotter", hostile, "--top", 1, "--server", server.address, "--draw", photo.parent
    )
    assert "\x1b" not in done.stdout + done.stderr
    assert done.stdout.splitlines()[1].endswith("  red")


def test_the_frame_is_drawn_on_the_box_and_faint_ones_are_left_out():
    boxes = [Box(0, "red\n" * 99, 0.9, (40, 100, 290, 170)), Box(1, "green", 0.01, (10, 180, 30, 195))]
    changed = (np.asarray(draw(encode(scene((320, 200))), boxes)) != 110).any(-1)
    assert changed[130].nonzero()[0].tolist() == [40, 41, 42, 287, 288, 289]
    assert changed.any(1).nonzero()[0].max() == 169


def test_no_picture_replaces_an_image_or_another_picture(photo, tmp_path):
    names = [path.name for path in destinations(tmp_path / "out", ["a/cat.jpg", "b/Cat.png", "dog.jpg"])]
    assert names == ["cat.boxes.png", "Cat.boxes-2.png", "dog.boxes.png"]
    assert destinations(tmp_path / "out.png", [str(photo)]) == [tmp_path / "out.png"]
    (link := tmp_path / "link.jpg").symlink_to(photo)
    os.mkfifo(pipe := tmp_path / "pipe")
    for target, images, message in [
        (photo, [photo], "one of the images"),
        (link, [photo], "one of the images"),
        (tmp_path / "out.png", [photo, link], "give --draw a folder"),
        (tmp_path / "out.png", [pipe], "is a pipe"),
    ]:
        with pytest.raises(UsageError, match=message):
            destinations(target, list(map(str, images)))
