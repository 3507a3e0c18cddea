"""Retries, and the threads that read ahead."""

import itertools
import os
import subprocess
import sys
import threading

import pytest

from cnnreg.errors import UnavailableError
from cnnreg.service.batch.streams import ahead
from cnnreg.storage import store
from cnnreg.storage.disk import Disk
from tests.batch.support import image, put
from tests.serving import eventually

pytestmark = pytest.mark.usefixtures("registry")

REAL_PAUSES = store.RETRY_PAUSES


def test_retries_are_spread_and_outlast_a_restart_once_the_store_has_answered(monkeypatch):
    def pauses_until_it_gives_up(disk):
        pauses = []
        with monkeypatch.context() as patch:
            patch.setattr(store.time, "sleep", pauses.append)
            patch.setattr(os, "fstat", lambda _: os.read(-1, 1))
            with pytest.raises(UnavailableError):
                disk.read_within("a.png", 2**20)
        return pauses

    monkeypatch.setattr(store, "RETRY_PAUSES", REAL_PAUSES)
    put("a.png", image(0))
    disk = Disk()
    assert sum(pauses_until_it_gives_up(disk)) < 25
    disk.read_within("a.png", 2**20)
    first, second = pauses_until_it_gives_up(disk), pauses_until_it_gives_up(disk)
    assert min(sum(first), sum(second)) > 60
    assert not set(first) & set(second)


def test_a_read_that_is_still_retrying_does_not_hold_up_the_exit():
    script = (
        "import time; from cnnreg.service.batch.streams import ahead; next(ahead(time.sleep, [0, 600], 2))"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


def test_reading_ahead_keeps_the_order_on_a_few_threads_that_end_with_it():
    threads = set()

    def invert(number):
        threads.add(threading.current_thread())
        return 1 / number

    results = ahead(invert, range(100, -100, -1), 4)
    assert list(itertools.islice(results, 100)) == [1 / number for number in range(100, 0, -1)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(threads) <= 4
    eventually(lambda: not any(thread.is_alive() for thread in list(threads)))
