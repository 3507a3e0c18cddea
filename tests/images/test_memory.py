"""What decoding takes, and what happens where it can't be had."""

import subprocess
import sys

import pytest
from PIL import Image

from cnnreg.images import probe
from cnnreg.images.memory import usable_memory
from cnnreg.service.inference.batches import DECODED, PIXEL_BYTES, ImageBatch
from tests.images.hazards import blank_webp, capped
from tests.support import encode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

START = """
import re, resource, sys
from cnnreg.errors import InputError
from cnnreg.images import probe, read_image
def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
data = sys.stdin.buffer.read()
"""
PEAK = """
header = probe(data)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
read_image(header, 32).resized(32, 32)
print(status("VmHWM") - before)
"""
READ = """
try:
    read_image(data)
except InputError as error:
    print(error)
"""
SIZE = (3000, 2000)


def run(script, data, **settings):
    command = [sys.executable, "-c", START + script]
    return subprocess.check_output(command, input=data, **settings).decode()


def sample(format, mode, **options):
    return lambda: encode(Image.new(mode, SIZE, 1), format, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: blank_webp(2500),
        sample("PNG", "RGBA"),
        sample("PNG", "RGB", transparency=(0, 0, 0)),
        sample("PNG", "I;16"),
        sample("GIF", "P"),
        sample("TIFF", "F", compression="tiff_adobe_deflate"),
        sample("TIFF", "RGB", compression="tiff_adobe_deflate", strip_size=2**30),
        sample("TIFF", "RGB", tiffinfo={274: 6}),
        sample("JPEG", "CMYK", progressive=True),
        sample("JPEG", "RGB", progressive=True),
        sample("AVIF", "RGBA", speed=10, subsampling="4:4:4"),
    ],
)
def test_the_engine_is_told_what_decoding_takes(make):
    data = make()
    told = ImageBatch.of([probe(data)]).headers[0, DECODED] * PIXEL_BYTES
    assert 0.6 < int(run(PEAK, data)) / told < 1.1


@pytest.mark.parametrize(
    "make", [lambda: blank_webp(15_990), lambda: encode(Image.new("P", (12_000, 12_000)), transparency=0)]
)
def test_an_image_that_cannot_fit_is_refused_by_its_header(make):
    said = run(READ.replace("read_image", "probe"), make(), preexec_fn=capped(2**31))
    assert "MiB of memory to decode, over the limit of" in said


@pytest.mark.parametrize("make", [lambda: blank_webp(4000), sample("PNG", "RGBA")])
def test_memory_that_runs_out_all_the_same_is_not_called_damage(make):
    squeeze = "probe(data); resource.setrlimit(resource.RLIMIT_AS, (status('VmSize') + 2**23,) * 2)"
    assert "memory ran out" in run(squeeze + READ, make())


def test_the_budget_shrinks_with_the_memory():
    script = "from cnnreg.service.inference.budget import PixelBudget; print(PixelBudget(2**40, int).limit)"
    assert 0 < int(run(script, b"", preexec_fn=capped(2**31))) * PIXEL_BYTES < 2**29


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "1000"}),
        ("0::/", {"memory.max": "1000\n"}),
        ("5:cpu:/\n4:memory:/not/mounted\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_cgroup_or_one_above_it_sets_a_limit(tmp_path, groups, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == 1000
