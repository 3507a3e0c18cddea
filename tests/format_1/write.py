"""How the archives beside this file were written. Never write them again: add a folder for each new format.

In a checkout of release 0.1 (85a3e14): PYTHONPATH=. python PATH/TO/write.py
"""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import torch

from cnnreg.converters.boxes import network as box_network
from cnnreg.converters.boxes.run import BoxJob, train_boxes
from cnnreg.converters.networks import lenet
from cnnreg.converters.training.plan import TrainingRequest
from cnnreg.converters.training.run import train
from cnnreg.registry import Registry
from cnnreg.service.batch import scorer
from tests.batch.support import image, interrupt, put, tar
from tests.locating.support import scene
from tests.support import cnnreg, encode, picture, register_tiny

HERE = Path(__file__).absolute().parent
MODIFIED = 1_700_000_000  # of every file: a ledger's keys hash it


def scoring():
    register_tiny(Registry())
    for seed, name in enumerate(["a", "b", "café", "d", "e", "f", "t/u", "t/v"]):
        put(f"photos/{name}.png", image(seed))
    put("photos/corrupt.png", b"not an image")
    put("photos/s.tar", tar((f"{number}.png", image(10 + number)) for number in range(30)))
    for path in Path("photos").rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))
    for output in ("out.parquet", "out.csv", "out.jsonl", "out/"):
        cnnreg("score", "tiny", "photos", "-o", output, "--features", expect=3)
    scorer.PART_ROWS = 4  # so that the job stops inside the shard
    interrupt(output="stopped.parquet", features=True, after=8)


def pulled():
    register_tiny(Registry(), labels=("ant", "bée"), synsets=("n02219486", "n02206856"))
    put("photo.png", image(0))
    cnnreg("pull", "tiny", "pulled")
    Path("classified.json").write_text(cnnreg("classify", "tiny", "photo.png", "--json").stdout)
    shutil.rmtree("registry")


def boxes():
    lines = []
    for number in range(40):
        x, y = 5 + number * 7 % 50, 5 + number * 11 % 40
        colour, box = ("green", "blue")[number % 2], (x, y, x + 40, y + 40)
        put(f"scenes/{number}.png", encode(scene((128, 96), (colour, box))))
        lines.append(f"{number}.png,{number % 2},{','.join(map(str, box))}\n")
    Path("scenes/boxes.csv").write_text("file,class,x0,y0,x1,y1\n" + "".join(lines))
    put("photo.png", encode(scene((128, 96), ("green", (30, 20, 70, 60)))))
    # Weights of three values compress well, and only the graph records a head's width.
    torch.manual_seed(0)
    weights = lenet.build("lenet5", 10).state_dict()
    torch.save({key: (each / each.abs().max()).round() / 8 for key, each in weights.items()}, "scenes/w.pt")
    cnnreg("export", "lenet5", "--weights", "scenes/w.pt")
    box_network.WIDTH = 12
    for name in ("regressor", "detector"):
        settings = {"name": name, "detect": name == "detector", "device": "cpu"}
        parent = Registry().resolve("lenet5")
        train_boxes(Registry(), BoxJob(boxes=Path("scenes/boxes.csv"), parent=parent, **settings))
        Path(f"{name}.json").write_text(cnnreg("locate", f"{name}:1", "photo.png", "--json").stdout)
    shutil.rmtree("scenes")


def training():
    for number in range(20):
        put(f"data/{'ab'[number % 2]}/{number}.png", encode(picture(8, 8, number)))

    def stop_after_one_epoch(remark):
        if remark.startswith("Epoch 1/"):
            raise KeyboardInterrupt

    overrides = {"epochs": 2, "batch_size": 4, "rate": 0.01}
    settings = {"network": "lenet5", "data": Path("data"), "overrides": overrides, "device": "cpu"}
    unbroken = train(Registry(), TrainingRequest(**settings, checkpoints=Path("checkpoints")))
    Path("curves.json").write_text(json.dumps(unbroken.manifest.details["training"]["curves"]))
    shutil.rmtree("registry")
    with contextlib.suppress(KeyboardInterrupt):
        job = TrainingRequest(**settings, checkpoints=Path("checkpoints"), keep_epochs=Path("epochs"))
        train(Registry(), job, stop_after_one_epoch)
    Path("epochs/epoch-000.safetensors").unlink()  # a third of the archive


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFIED, deep=False)


if __name__ == "__main__":
    os.environ |= {"CNNREG_REGISTRY": "registry", "CNNREG_DEVICE": "cpu", "PYTHONPATH": str(Path.cwd())}
    for write in (scoring, pulled, boxes, training):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write()
            with tarfile.open(HERE / f"{write.__name__}.tar.xz", "w:xz") as archive:
                for path in sorted(Path().iterdir()):
                    archive.add(path, filter=anonymous)
