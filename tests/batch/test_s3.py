"""Against SeaweedFS on loopback."""

import contextlib
import io
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cnnreg.errors import AccessError, ConflictError, NotFoundError, UnavailableError
from cnnreg.service.batch import job, large_files, units
from cnnreg.service.batch.sources import Source
from cnnreg.storage import bucket as bucket_module
from cnnreg.storage import store_for
from tests.batch.proxy import Proxy
from tests.batch.support import (
    assert_same,
    fill,
    image,
    interrupt,
    rows,
    score,
    sources,
    start,
    tar,
    undisturbed,
)
from tests.serving import eventually
from tests.support import json_lines

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("registry")]


@pytest.fixture(autouse=True)
def _reconnect(s3_server, monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 32)
    bucket_module._client.cache_clear()
    yield
    bucket_module._client.cache_clear()  # or later tests would get this one's proxy or wrong key


@pytest.fixture(scope="module")
def s3(s3_server):
    return s3_server.filesystem()


@pytest.fixture(scope="module")
def shared_bucket(s3_server):
    return s3_server.new_bucket()


@pytest.fixture
def place(shared_bucket, tmp_path):
    return f"{shared_bucket}/{tmp_path.name}"


@pytest.fixture
def proxy(s3_server, monkeypatch):
    with Proxy(s3_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
        yield proxy


def upload(s3, place, names):
    s3.pipe({f"{place}/{name}": Path(name).read_bytes() for name in names}, batch_size=16)


def download(s3, path):
    return pq.read_table(io.BytesIO(s3.cat_file(path))).to_pylist()


@pytest.mark.slow
def test_more_keys_than_a_page_holds_are_scored_into_a_bucket_and_updated(s3, place, monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 256)
    photos = fill("photos", 1100)
    upload(s3, place, photos)
    s3.pipe({f"{place}/photos/.DS_Store": b"x", f"{place}/photos-2/a.png": image(0)})
    source, output = f"{place}/photos", f"{place}/out.parquet"

    assert score(source, output).passed_over == 1
    assert [row["source"] for row in download(s3, output)] == [f"{place}/{name}" for name in photos]
    assert_same(download(s3, output), undisturbed(), "source", "stamp")
    assert [name.rpartition("/")[2] for name in s3.find(f"{place}/.out.parquet.cnnreg")] == ["finished.json"]

    s3.pipe({f"{place}/{photos[1050]}": image(200), f"{place}/{photos[3]}": Path(photos[3]).read_bytes()})
    assert score(source, output, update=True).scored == 1


def test_lists_globs_and_shards(s3, place, monkeypatch):
    monkeypatch.setattr(large_files._Blocks, "SIZE", 20_000)
    photos = fill("photos", 30)
    upload(s3, place, photos)
    listed = "\n".join([*(f"../{name}" for name in photos), "gone.png", "empty.png"])
    shard = tar((name, Path(name).read_bytes()) for name in photos)
    s3.pipe({f"{place}/l/list.txt": listed.encode(), f"{place}/l/empty.png": b"", f"{place}/s.tar": shard})
    expected, elsewhere = undisturbed(), ("source", "stamp", "shard", "member")

    score(f"{place}/l/list.txt")
    assert_same(rows()[:30], expected, *elsewhere)
    assert [row["error"] for row in rows()[30:]] == ["there is no such object", "the file is empty"]
    assert score(f"{place}/l/list.txt", update=True).scored == 0
    for pattern in ("*.tar", "photos/*/*.png"):
        score(f"{place}/{pattern}", overwrite=True)
        assert_same(rows(), expected, *elsewhere)


def test_a_glob_lists_only_where_it_can_match(s3, place, proxy, monkeypatch):
    wanted = ["day-1/best/a.png", "day-1/best/b.png", "day-10/best/c.png"]
    others = [f"{folder}/{number}.png" for folder in ("cat", "day-1/all") for number in range(60)]
    s3.pipe({f"{place}/{name}": b"x" for name in [*wanted, *others, "day-1/best/deep/d.png"]}, batch_size=16)
    ask = bucket_module.S3FileSystem.call_s3

    def in_small_pages(self, method, **options):
        return ask(self, method, **({"MaxKeys": 10} if method == "list_objects_v2" else {}) | options)

    def listings():
        return sum(count for request, count in proxy.seen.items() if b"list-type" in request)

    monkeypatch.setattr(bucket_module.S3FileSystem, "call_s3", in_small_pages)
    assert [file.name for file in Source(f"{place}/day-*/best/*.png")] == [
        f"{place}/{name}" for name in wanted
    ]
    assert listings() == 3  # one finds that the glob is no folder; the whole listing has 13 pages
    assert len(list(Source(f"{place}/**/*.png"))) == 124
    assert [file.name for file in Source(f"{place}/cat/{{8..10}}.png")] == [
        f"{place}/cat/{n}.png" for n in (8, 9, 10)
    ]


def test_a_folder_of_parts_is_resumed_and_replaced(s3, place):
    fill("photos", 100)
    interrupt(output=f"{place}/out/")
    assert not s3.glob(f"{place}/out/_SUCCESS") + s3.glob(f"{place}/out/*.parquet")
    assert score(output=f"{place}/out/").scored <= 80
    score(output=f"{place}/out/", overwrite=True)
    written = [row for part in sorted(s3.glob(f"{place}/out/*.parquet")) for row in download(s3, part)]
    assert_same(written, undisturbed())
    assert s3.exists(f"{place}/out/_SUCCESS")


@pytest.mark.slow
def test_a_live_job_keeps_its_output_and_a_killed_one_gives_it_up(s3, place, monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 4096)
    (photo,) = fill("photos", 1)
    Path("list.txt").write_text(f"{photo}\n" * 200_000)
    output = f"{place}/out.jsonl"
    with start("tiny", "list.txt", "-o", output) as process:
        try:
            eventually(lambda: s3.glob(f"{place}/.out.jsonl.cnnreg/work/*/*.part"))
            with pytest.raises(ConflictError, match="another job is writing"):
                score("list.txt", output)
        finally:
            process.kill()

    monkeypatch.setattr(bucket_module, "LEASE_SECONDS", 1.0)
    Path("list.txt").write_text(f"{photo}\n" * 16_385)  # the first unit, and one image more
    assert score("list.txt", output).scored < 16_385
    assert len(json_lines(s3.cat_file(output))) == 16_385


def test_of_jobs_that_race_for_an_abandoned_lease_one_wins(s3, place, monkeypatch):
    monkeypatch.setattr(bucket_module, "LEASE_SECONDS", 1.0)
    s3.pipe(f"{place}/lock", b"a dead job")
    store, everyone_tried, winners = store_for(place), threading.Barrier(8), []

    def race():
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ConflictError):
                winners.append(stack.enter_context(store.lock(f"{place}/lock")))
            everyone_tried.wait(30)

    racers = [threading.Thread(target=race) for _ in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert len(winners) == 1


def test_a_job_that_lost_its_lease_publishes_nothing(s3, place, photos, monkeypatch):
    monkeypatch.setattr(bucket_module, "LEASE_SECONDS", 1000.0)

    class Usurper(job.Watcher):
        def advanced(self, progress):
            s3.pipe(f"{place}/.out.csv.cnnreg/lock", b"another job")

    with pytest.raises(ConflictError, match="another job is writing"):
        score(output=f"{place}/out.csv", watcher=Usurper())
    assert not s3.exists(f"{place}/out.csv")
    assert s3.cat_file(f"{place}/.out.csv.cnnreg/lock") == b"another job"


@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_passing_faults_leave_no_trace(s3, place, photos, proxy, monkeypatch, fault):
    monkeypatch.setattr("cnnreg.storage.store.RETRY_PAUSES", (0.01,) * 6)
    upload(s3, place, photos)
    proxy.fault = lambda request: fault if proxy.seen[request] <= 3 and b"000007.png" in request else None
    assert score(f"{place}/photos").errors == 0
    assert max(proxy.seen.values()) == 4


@pytest.mark.parametrize(("fault", "error"), [("expired", AccessError), ("busy", UnavailableError)])
def test_a_lasting_fault_stops_the_job_resumably(s3, place, proxy, fault, error):
    photos = fill("photos", 300)
    upload(s3, place, photos)
    proxy.fault = lambda request: fault if b"000299.png" in request else None
    with pytest.raises(error, match=r"000299.png.*the same command carries it on"):
        score(f"{place}/photos")
    assert not Path("out.parquet").exists()

    proxy.fault = lambda request: None
    summary = score(f"{place}/photos")
    assert (summary.errors, summary.scored < 300) == (0, True)
    assert sources() == [f"{place}/{name}" for name in photos]


def test_a_missing_bucket_and_wrong_credentials_are_named(place, photos, monkeypatch):
    with pytest.raises(NotFoundError, match="no bucket absent"):
        score(output="s3://absent/out.csv")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    bucket_module._client.cache_clear()
    with pytest.raises(AccessError, match="check your AWS credentials"):
        score(f"{place}/photos")
