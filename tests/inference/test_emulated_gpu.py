"""The whole CUDA back end, on a GPU that the CPU emulates, against the CPU back end."""

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from cnnreg import Client
from cnnreg.errors import UnavailableError
from tests import fake_gpu
from tests.images.reference import ADOBE_RGB
from tests.serving import Server, eventually
from tests.support import TINY, cnnreg, encode, json_lines, picture, register_tiny

pytest.importorskip("nvidia.nvimgcodec", reason="it is installed only on Linux x86-64")


def files():
    photo, exif = picture(72, 48), Image.Exif()
    jpeg = encode(photo, "JPEG")
    yield "plain.jpg", jpeg
    yield "cut.jpg", jpeg[:-200] + b"\xff\xd9"
    yield "cut-then-more.jpg", jpeg[:-200] + b"\xff\xd9" + jpeg
    yield "progressive.jpg", encode(photo, "JPEG", progressive=True)
    yield "grey.jpg", encode(photo.convert("L"), "JPEG")
    yield "cmyk.jpg", encode(photo.convert("CMYK"), "JPEG")
    yield "middle-grey.jpg", encode(Image.new("RGB", (40, 40), (128,) * 3), "JPEG")
    yield "wide-gamut.jpg", encode(photo, "JPEG", icc_profile=ADOBE_RGB)
    yield "lossless.png", encode(photo)
    for exif[0x0112] in range(2, 9):
        yield f"turned-{exif[0x0112]}.jpg", encode(photo, "JPEG", exif=exif)


@pytest.mark.parametrize(("tta", "count"), [("center", None), ("ten-crop", 1), ("dense", 2)])
def test_a_scoring_job_gives_the_rows_that_a_cpu_gives(registry, tmp_path, tta, count):
    register_tiny(registry)
    (tmp_path / "photos").mkdir()
    for name, content in list(files())[:count]:
        (tmp_path / "photos" / name).write_bytes(content)

    def rows(device, **settings):
        settings["expect"] = 3 * (count != 1)  # for the cut file
        words = [
            "tiny",
            tmp_path / "photos",
            "-o",
            output := tmp_path / f"{device[:3]}.jsonl",
            "--probabilities",
        ]
        cnnreg(
            "score", *words, "--tta", tta, "--device", device, "--registry", tmp_path / "registry", **settings
        )
        return json_lines(output.read_text())

    for found, wanted in zip(rows("cuda:0", env=fake_gpu.environment("emulated")), rows("cpu"), strict=True):
        assert (found["error"], found["views"]) == (wanted["error"], wanted["views"])
        np.testing.assert_allclose(
            found["probabilities"] or 0, wanted["probabilities"] or 0, atol=0.01, err_msg=found["source"]
        )


def test_an_ensemble_gives_each_member_its_own_preprocessing(registry, tmp_path):
    padded = replace(TINY, resize=32, fit="pad", fill=(250, 9, 90), interpolation="bicubic", colours="stored")
    register_tiny(registry, "padded", preprocessing=padded)
    register_tiny(registry, "squashed", 1, preprocessing=replace(TINY, fit="squash"))
    photo = picture(72, 49)
    (tmp_path / "wide-gamut.jpg").write_bytes(encode(photo, "JPEG", icc_profile=ADOBE_RGB))
    photo.putalpha(100)
    (tmp_path / "transparent.png").write_bytes(encode(photo))

    def probabilities(device, **settings):
        words = ["padded+squashed", tmp_path / "wide-gamut.jpg", tmp_path / "transparent.png", "--top", 7]
        words += ["--json", "--device", device, "--registry", tmp_path / "registry"]
        records = json_lines(cnnreg("classify", *words, **settings).stdout)
        return [{each["index"]: each["probability"] for each in record["top"]} for record in records]

    on_gpu = probabilities("cuda:0", env=fake_gpu.environment("emulated"))
    assert on_gpu == [pytest.approx(each, abs=0.005) for each in probabilities("cpu")]


def test_a_decoder_that_would_score_a_cut_file_is_not_used(registry, tmp_path):
    register_tiny(registry)
    environment = fake_gpu.environment("emulated", CARELESS="1")
    with (
        Server(tmp_path / "registry", device="cuda:0", env=environment) as server,
        Client(server.address) as client,
    ):
        assert "truncated" in client.classify("tiny", dict(files())["cut.jpg"])[0].error
        assert "decoding JPEGs with Pillow" in server.greeting
        assert "would not notice a truncated one" in server.log


def test_a_worker_counts_its_fallbacks_and_is_replaced_after_a_fault(registry, tmp_path):
    register_tiny(registry)
    environment, photos = fake_gpu.environment("emulated", FAULT=str(tmp_path / "fault")), dict(files())
    with (
        Server(tmp_path / "registry", "--metrics", "127.0.0.1:0", device="cuda:0", env=environment) as server,
        Client(server.address, patience=0) as client,
    ):
        assert "decoding JPEGs with nvJPEG" in server.greeting
        expected, cut = client.classify("tiny", [photos["plain.jpg"], photos["cut.jpg"]])
        assert "truncated" in cut.error
        assert server.metric("cnnreg_decoder_fallbacks_total") == 1
        (tmp_path / "fault").touch()
        with pytest.raises(UnavailableError, match="the GPU failed"):
            client.classify("tiny", photos["plain.jpg"])
        (tmp_path / "fault").unlink()
        eventually(lambda: server.metric("cnnreg_restarts_total"))
        with Client(server.address) as patient:
            assert patient.classify("tiny", photos["plain.jpg"]) == [expected]
