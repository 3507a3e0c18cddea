"""Whole runs, on small networks."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cnnreg.converters.convert import load_network
from cnnreg.converters.training import progress
from cnnreg.converters.training.checkpoints import kept_epochs
from cnnreg.converters.training.plan import TrainingRequest
from cnnreg.converters.training.recipes import Recipe
from cnnreg.converters.training.run import train
from cnnreg.errors import CnnregError, ConflictError, InputError, UsageError
from cnnreg.registry.manifest import CONVOLUTIONAL
from cnnreg.service.evaluation import evaluate
from tests.support import CNNREG, cnnreg, json_lines, register_tiny
from tests.training.support import assert_served_as_trained

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
QUICK = {"epochs": 5, "batch_size": 8, "rate": 0.01, "hold_out": 0.25}
QUICK_OPTIONS = ("--batch-size", 8, "--rate", 0.01, "--device", "cpu")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def run(registry, data, network="lenet5", remark=print, overrides=QUICK, **fields):
    return train(
        registry,
        TrainingRequest(network=network, data=data, overrides=overrides, device="cpu", **fields),
        remark,
    )


def weights_of(registry, version):
    return load_network(registry, registry.resolve(str(version))).state_dict()


def uncalibrated_weights_of(registry, version):
    temperature = version.manifest.details["training"]["temperature"]
    weights = weights_of(registry, version)
    return weights | {key: weights[key] * temperature for key in ("fc3.weight", "fc3.bias")}


def test_a_run_learns_registers_and_is_not_repeated(registry, stripes, tmp_path):
    data, remarks = stripes(), []
    (data / "down" / "broken.jpg").write_bytes(b"not an image")
    version = run(registry, data, remark=remarks.append, seed=7)
    record = version.manifest.details["training"]
    assert (str(version), version.manifest.labels) == ("lenet5:1", ("across", "down", "slanted"))
    assert (record["seed"], record["recipe"]["epochs"], len(record["curves"])) == (7, 5, 5)
    assert record["images"] == {"train": 45, "held_out": 15, "skipped": 1}
    assert record["accuracy"] > 0.9
    assert "broken.jpg" in remarks[0]
    assert_served_as_trained(registry, version, data)
    assert not list((tmp_path / "cache").rglob("*.pt"))
    assert run(registry, data, seed=7) == version
    assert run(registry, data, seed=8).number == 2


@pytest.mark.parametrize("input", ["mean-image", "whitened"])
def test_preprocessing_ends_up_in_the_graph(registry, stripes, input):
    data = stripes()
    version = run(registry, data, overrides={**QUICK, "input": input})
    assert (CONVOLUTIONAL in version.manifest.files) == (input != "whitened")
    assert_served_as_trained(registry, version, data)


def test_copies_of_training_images_do_not_count_as_held_out(registry, stripes, tmp_path):
    shutil.copy(stripes("d/train") / "down/0.png", stripes("d/val", count=2, seed=1) / "down/copy.png")
    version = run(registry, tmp_path / "d", overrides={"epochs": 1})
    assert version.manifest.details["training"]["images"] == {"train": 60, "held_out": 6, "skipped": 0}


@pytest.mark.parametrize(("network", "output"), [("lenet5", "fc3"), ("nin-cifar", "features.20")])
def test_freezing_trains_only_the_output_layer(registry, stripes, network, output):
    scratch = {**QUICK, "epochs": 1, "input": "mean-colour", "init": "he"}
    parent = run(registry, stripes(count=4), network, overrides=scratch)
    data = stripes("other", ("p", "q"), seed=1)
    child = run(registry, data, network, overrides={}, parent=network, freeze=True, name="mine")
    before, after = weights_of(registry, parent), weights_of(registry, child)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {f"{output}.weight", f"{output}.bias"}
    assert child.manifest.details["training"]["accuracy"] > 0.8
    assert_served_as_trained(registry, child, data)


def test_fine_tuning_changes_every_layer_and_remembers_the_parents_images(registry, stripes):
    first = stripes()
    parent = run(registry, first)
    data = stripes("other", ("across", "down", "slanted", "sloped"), seed=1)
    child = run(registry, data, overrides={"batch_size": 8, "rate": 0.002}, parent="lenet5", name="mine")
    before, after = weights_of(registry, parent), weights_of(registry, child)
    assert not any(torch.equal(before[key], after[key]) for key in before)
    record = child.manifest.details["training"]
    balanced = [epoch["val_balanced_accuracy"] for epoch in record["curves"]]
    assert balanced[record["epoch"] - 1] == max(balanced) > 0.9
    assert child.manifest.origin.parent == "lenet5:1"
    assert_served_as_trained(registry, child, data)
    assert evaluate(registry, "mine", first).results[0].trained_on == 45


def test_a_name_keeps_its_own_order_of_classes(registry, stripes):
    register_tiny(registry, "mine", labels=("slanted", "Across", "down"))
    data = stripes()
    version = run(registry, data, name="mine")
    assert (version.number, version.manifest.labels) == (2, ("slanted", "Across", "down"))
    assert_served_as_trained(registry, version, data)


def test_refusals_come_before_any_image_is_read(registry, stripes):
    data, remarks = stripes(count=2), []
    run(registry, data, overrides={"epochs": 1})
    register_tiny(registry)
    (data / "down" / "broken.jpg").touch()
    for error, message, fields in [
        (ConflictError, "tiny holds other labels", {"name": "tiny"}),
        (ConflictError, "no torch weights", {"parent": "tiny"}),
        (UsageError, "add --from", {"freeze": True}),
        (UsageError, "is a lenet5, not a lenet", {"network": "lenet", "parent": "lenet5"}),
        (UsageError, "can't augment", {"parent": "lenet5", "freeze": True, "overrides": {"mirror": True}}),
        (UsageError, "its own weights", {"parent": "lenet5", "overrides": {"input": "whitened"}}),
        (UsageError, "sides must", {"overrides": {"sides": "8,16"}}),
    ]:
        with pytest.raises(error, match=message):
            run(registry, data, remark=remarks.append, **fields)
    assert not remarks


def test_data_that_cannot_be_trained_on(registry, stripes):
    with pytest.raises(InputError, match="two classes or more"):
        run(registry, stripes("one", ("only",)))
    with pytest.raises(InputError, match="no image is left to measure"):
        run(registry, stripes("few", count=1))
    (stripes("bad", count=1) / "down/0.png").write_bytes(b"")
    with pytest.raises(InputError, match="no image of 'down' can be read"):
        run(registry, stripes("bad", ()))


def test_divergence_stops_with_advice_and_registers_nothing(registry, stripes):
    with pytest.raises(CnnregError, match=r"loss became .*--rate 1e\+08"):
        run(registry, stripes(), overrides={**QUICK, "rate": 1e9})
    assert not registry.versions()


def test_a_run_that_diverges_late_carries_on_at_a_lower_rate(registry, stripes, tmp_path, monkeypatch):
    data, epochs, remarks = stripes(), tmp_path / "epochs", []
    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "rate_at", lambda recipe, progress: recipe.rate if progress < 0.4 else 1e30)
        with pytest.raises(CnnregError, match=r"in epoch 3.*from epoch 2, add --rate 0.001 --resume") as stop:
            run(registry, data, keep_epochs=epochs)
    checkpoint, gentle = Path(*shlex.split(str(stop.value).partition("--resume")[2])), QUICK | {"rate": 1e-9}
    with pytest.raises(ConflictError, match="other data or settings"):
        run(registry, data, overrides=gentle, resume=checkpoint, seed=1)
    with pytest.raises(InputError, match="not a checkpoint"):
        run(registry, data, overrides=gentle, resume=data / "down/0.png")

    version = run(registry, data, "lenet5", remarks.append, gentle, resume=checkpoint, keep_epochs=epochs)
    assert "Resuming after epoch 2" in remarks
    kept = kept_epochs(epochs, version)
    assert list(kept) == list(range(6))
    torch.testing.assert_close(uncalibrated_weights_of(registry, version), load_file(kept[2]))  # rate near 0
    assert run(registry, data, overrides=gentle) != version


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(registry, stripes, tmp_path):
    environment = os.environ | ONE_THREAD
    arguments = ["train", "lenet5", stripes(), *QUICK_OPTIONS, "--epochs", 6, "--set", "shift=2"]
    arguments += ["--set", "crops=area", "--set", "keep=best", "--json"]
    kept = [*arguments, "--keep-epochs", tmp_path / "epochs"]
    (tmp_path / "epochs").mkdir()
    os.mkfifo(
        trap := tmp_path / "epochs/epoch-003.partial"
    )  # writing there blocks, so the kill is never late
    with subprocess.Popen([*CNNREG, *map(str, kept)], stderr=subprocess.PIPE, env=environment) as process:
        next(line for line in process.stderr if line.startswith(b"Epoch 2/"))
        process.kill()
    trap.unlink()
    assert not registry.versions()

    resumed = cnnreg(*kept, env=environment)
    assert "Resuming after epoch 2" in resumed.stderr
    assert "Epoch 1/" not in resumed.stderr
    cnnreg(*arguments, "--name", "straight", env=environment)
    version, final = registry.resolve("lenet5"), weights_of(registry, "straight")
    torch.testing.assert_close(weights_of(registry, version), final, rtol=0, atol=0)

    epochs, (printed,) = kept_epochs(tmp_path / "epochs", version), json_lines(resumed.stdout)
    assert list(epochs) == list(range(7))
    torch.testing.assert_close(
        load_file(epochs[printed["epoch"]]), uncalibrated_weights_of(registry, version)
    )
    with pytest.raises(ConflictError, match="another run"):
        run(registry, tmp_path / "stripes", keep_epochs=tmp_path / "epochs")


@pytest.mark.slow
def test_two_processes_under_torchrun_learn_what_one_does(registry, stripes):
    data = stripes(count=15)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = ["train", "lenet5", data, *QUICK_OPTIONS, "--epochs", 2, "--set", "chunk=3"]
    done = subprocess.run(
        [*torchrun, "-m", "cnnreg", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
    )
    assert (done.returncode, done.stdout) == (0, "lenet5:1\n"), done.stderr
    assert done.stderr.count("Epoch 2/2") == 1
    shared = registry.resolve("lenet5")
    alone = run(registry, data, overrides={"epochs": 2, "batch_size": 8, "rate": 0.01}, name="alone")
    assert shared.manifest.details["training"]["processes"] == 2
    torch.testing.assert_close(weights_of(registry, shared), weights_of(registry, alone), atol=1e-4, rtol=0)
    assert_served_as_trained(registry, shared, data)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_mixed_precision_on_a_gpu(registry, stripes):
    data, overrides = stripes(), {**QUICK, "epochs": 20, "mirror": False}
    version = train(
        registry, TrainingRequest(network="resnet20-cifar", data=data, overrides=overrides, device="cuda")
    )
    assert version.manifest.details["training"]["accuracy"] > 0.9
    assert evaluate(registry, str(version), data, device="cpu").results[0].top1 > 0.9


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_lenet5_on_fashion_mnist(registry):
    reported = run(registry, FASHION_MNIST, overrides={}).manifest.details["training"]["accuracy"]
    assert reported >= 0.88
    assert evaluate(registry, "lenet5", FASHION_MNIST).results[0].top1 == pytest.approx(reported, abs=0.002)


def test_a_pipe_gets_plain_lines_during_each_long_step(registry, stripes, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 1e-6)
    run(registry, stripes(), overrides={**QUICK, "epochs": 1})
    printed = capsys.readouterr().err
    for line in ("Reading: 60 of 60", r"Epoch 1/1: \d+ of 45 images, .* left, loss", "Held out: 15 of 15"):
        assert re.search(f"^{line}", printed, re.MULTILINE)
    assert "\r" not in printed


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has another OpenMP")
@pytest.mark.parametrize(("settings", "spins"), [({}, 2000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_waiting_threads_spin_only_briefly(registry, tmp_path, settings, spins):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment = others | settings | {"OMP_DISPLAY_ENV": "VERBOSE"}
    done = cnnreg("train", "lenet5", tmp_path / "absent", env=environment, expect=1)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
