"""On a real cluster of two nodes, both on loopback."""

import json
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from cnnreg.errors import UnavailableError
from cnnreg.service.batch import job
from tests.batch.support import assert_same, image, parts, put, rows, score, start, tar, undisturbed
from tests.images.hazards import CRASHING_PATH, killer
from tests.servers import free_ports
from tests.serving import eventually
from tests.support import cnnreg

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("registry")]


@pytest.fixture(scope="module")
def cluster():
    """Ray's own test cluster, kept from reaching any other host."""
    with tempfile.TemporaryDirectory(prefix="ray") as home, pytest.MonkeyPatch.context() as patch:
        # Even with usage statistics off, the head asks the clouds' metadata services where it is unless
        # this file exists, and posts that they are off unless the address for that is no URL.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "PYTHONPATH": CRASHING_PATH,
            "XDG_CACHE_HOME": home,
            "RAY_TMPDIR": home,
            "RAY_worker_niceness": "0",  # or other tests starve the workers
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: be 127.0.0.1, and seek no route out
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for variable, value in environment.items():
            patch.setenv(variable, value)
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its settings were made"
        cluster = Cluster()
        try:
            cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def second_node(cluster):
    node = cluster.add_node(node_ip_address="127.0.0.1")
    yield node
    if node in cluster.worker_nodes:
        cluster.remove_node(node, allow_graceful=False)


def shards(count):
    for shard in range(count):
        members = [(f"{number}.png", image((shard + number) % 101)) for number in range(150)]
        put(f"photos/{shard:03}.tar", tar([*members, ("bad.png", b"bad")]))
    put("photos/loose.png", image(0))


def is_scoring(node):
    (raylet,) = node.all_processes["raylet"]
    for worker in psutil.Process(raylet.process.pid).children(recursive=True):
        try:
            if any(file.path.endswith((".tar", ".partial")) for file in worker.open_files()):
                return True
        except psutil.Error:
            continue
    return False


def score_and_kill(cluster, node, registry_folder):
    """Whether the node was caught scoring, and so died, before the job ended."""
    with start("tiny", "photos", "-o", "out.parquet", "--overwrite", "--ray", cluster.address) as driver:
        try:
            eventually(lambda: parts() or driver.poll() is not None, 300)
            away = registry_folder.rename(registry_folder.with_name("away"))  # no worker needs it
            eventually(lambda: is_scoring(node) or driver.poll() is not None, 300)
            if caught := driver.poll() is None:
                cluster.remove_node(node, allow_graceful=False)
            said = driver.communicate(timeout=300)[1]
        finally:
            driver.kill()
    away.rename(registry_folder)
    assert (driver.returncode, "Traceback" in said) == (3, False), said
    return caught


@pytest.mark.slow
def test_a_node_that_dies_mid_job_loses_no_row(cluster, second_node, tmp_path):
    for count in (40, 160, 640):  # the head may finish a short job before the other node's actor is up
        shards(count)
        if score_and_kill(cluster, second_node, tmp_path / "registry"):
            break
    else:
        pytest.fail("the second node never scored")
    assert_same(rows(), undisturbed())


@pytest.mark.slow
def test_a_job_that_was_killed_on_ray_carries_on_without_it(cluster):
    shards(30)
    with start(
        "tiny", "photos", "-o", "out.parquet", "--ray", cluster.address, stdout=subprocess.PIPE
    ) as driver:
        try:
            eventually(lambda: len(parts()) > 3 or driver.poll() is not None, 300)
        finally:
            driver.kill()
    summary = json.loads(cnnreg("score", "tiny", "photos", "-o", "out.parquet", "--json", expect=3).stdout)
    assert 0 < summary["scored"] < summary["images"]
    assert_same(rows(), undisturbed())


@pytest.mark.slow
def test_an_image_that_kills_its_actor_gets_an_error_row(cluster, photos):
    put(photos[30], killer())
    cnnreg("score", "tiny", "photos", "-o", "out.parquet", "--ray", cluster.address, expect=3, timeout=200)
    (failed,) = (row for row in rows() if row["error"])
    assert (failed["source"], "killed the process" in failed["error"]) == (photos[30], True)


def test_an_error_of_a_worker_reaches_the_user_as_one_line(cluster, photos):
    arguments = ["tiny+tiny", "photos", "-o", "out.parquet", "--features", "--ray", cluster.address]
    said = cnnreg("score", *arguments, expect=2).stderr
    assert said.splitlines()[-1] == "Error: an ensemble has no features of its own; name one model"


@pytest.mark.slow
def test_a_unit_that_kills_every_actor_stops_the_job(cluster, photos, monkeypatch):
    class Fatal:
        def __reduce__(self):
            return os._exit, (1,)

    monkeypatch.setattr(job._Run, "_unfinished", lambda *_: [Fatal()])
    with pytest.raises(UnavailableError, match="died 20 times"):
        score(ray=cluster.address)


@pytest.mark.filterwarnings("error:.*ray_remote_args")
def test_a_job_uses_no_option_that_ray_is_about_to_remove(cluster, photos):
    assert score(ray=cluster.address).images == len(photos)


def test_a_wrong_address_is_named_as_the_cause(photos, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    arguments = ["score", "tiny", "photos", "-o", "out.parquet", "--ray"]
    (port,) = free_ports(1)
    said = cnnreg(*arguments, f"127.0.0.1:{port}", expect=1).stderr
    assert f"no Ray cluster answers at 127.0.0.1:{port}: Connection refused" in said
    assert "HOST:PORT" in cnnreg(*arguments, f"http://127.0.0.1:{port}", expect=2).stderr


def test_a_listing_that_outlasts_its_job_starts_no_cluster(cluster, monkeypatch):
    import ray

    from cnnreg.service.batch.cluster import _dataset

    stopped, starts = threading.Event(), []

    def slow_listing():
        stopped.wait()
        yield "unit"

    ray.init(address=cluster.address)
    try:
        _dataset(slow_listing(), faults=[], attempts=None)
    finally:
        ray.shutdown()
    monkeypatch.setattr(ray, "init", lambda: starts.append("a cluster"))
    (listing,) = (thread for thread in threading.enumerate() if thread.name == "listing")
    stopped.set()
    listing.join()
    assert not starts
