"""The load generator: callers that each send one image, wait for the answer, and send the next."""

import asyncio
import itertools
import json
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import NamedTuple

import grpc
import numpy as np
import psutil
import uvloop

from cnnreg.protos.classifier_pb2 import DESCRIPTOR, ClassifyRequest, ClassifyResponse
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub

WARM_UP_SECONDS = 2
CALLERS = 128  # in one process
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
CLASSIFY = f"/{DESCRIPTOR.services_by_name['Classifier'].full_name}/Classify"


class Load(NamedTuple):
    rate: float  # calls a second
    calls: int  # timed or not
    latencies: list[float]
    answers: dict  # by the image's position

    def milliseconds(self, percentile):
        return float(np.percentile(self.latencies, percentile) * 1000)


def closed_loop(connect, images, callers, seconds, first=0):
    """`connect()` is a context manager that gives `call(image)`. A failed call fails the run.

    Each caller is timed over whole calls, from the end of its first, and keeps calling until all are done.
    So the load is steady throughout, and slow calls aren't cut off at the ends.
    """
    turns, latencies, answers = itertools.count(first), [], {}
    finished = [threading.Event() for _ in range(callers)]

    def caller(done):
        with connect() as call:

            def one_call():
                place = next(turns) % len(images)
                answers[place] = call(images[place])
                return time.perf_counter()

            try:
                ends = [one_call()]
                while ends[-1] - ends[0] < seconds:
                    ends.append(one_call())
            finally:
                done.set()
            while not all(each.is_set() for each in finished):
                one_call()
        latencies.extend(np.diff(ends))
        return (len(ends) - 1) / (ends[-1] - ends[0])

    with ThreadPoolExecutor(callers) as threads:
        rate = sum(threads.map(caller, finished))
    return Load(rate, next(turns) - first, latencies, answers)


def call_until(done, connect, images, callers):
    """Keep callers busy until `done()`, and return the time of each answer."""
    answered = []

    def caller(first):
        with connect() as call:
            for image in itertools.takewhile(lambda _: not done(), itertools.cycle(images[first::callers])):
                call(image)
                answered.append(time.perf_counter())

    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(caller, range(callers)))
    return answered


@contextmanager
def paused(processes):
    """With all their descendants, as some peers poll while idle."""
    tops = [psutil.Process(process.pid) for process in processes]
    family = [each for top in tops for each in (top, *top.children(recursive=True))]

    def tell(news):
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(news)

    tell(signal.SIGSTOP)
    try:
        yield
    finally:
        tell(signal.SIGCONT)


@contextmanager
def stub_for(address):
    """On a connection of its own, and with none of our client's retries."""
    with grpc.insecure_channel(address, _OWN_CONNECTION) as channel:
        yield ClassifierStub(channel)


@contextmanager
def grpc_caller(address, model, tta):
    def call(image):
        (result,) = stub.Classify(ClassifyRequest(model=model, tta=tta, images=[image])).results
        assert not result.error, result.error
        return result.top[0].index

    with stub_for(address) as stub:
        yield call


@contextmanager
def http_caller(url, model, tta):
    def call(image):
        connection.request("POST", f"/v1/models/{model}/classify?tta={tta}", image)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        (record,) = json.load(response)["results"]
        assert not record["error"], record["error"]
        return record["top"][0]["index"]

    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        yield call


async def _call_for(address, model, tta, files, seconds, probe):
    requests = itertools.cycle(
        [ClassifyRequest(model=model, tta=tta, images=[file]).SerializeToString() for file in files]
    )
    count, wanted = 0, True
    # A server shares connections, not calls, among its front ends.
    channels = [grpc.aio.insecure_channel(address, _OWN_CONNECTION) for _ in range(CALLERS // 8)]

    async def caller(channel):
        nonlocal count
        classify = channel.unary_unary(CLASSIFY, response_deserializer=ClassifyResponse.FromString)
        while wanted:
            assert not (await classify(next(requests))).results[0].error
            count += 1

    callers = asyncio.gather(*map(caller, channels * 8))
    await asyncio.sleep(1)
    before, first = count, probe()
    await asyncio.sleep(seconds)
    measured, wanted = (count - before, probe() - first), False
    await callers
    return measured


def measured_load(address, model, tta, files, seconds, probe=time.perf_counter):
    """The calls that many callers finish in some seconds after the first, and how much `probe()` grows."""
    return uvloop.run(_call_for(address, model, tta, files, seconds, probe))


def many_callers(address, model, tta, files, processes, seconds):
    """From several processes, as one Python client can't keep a GPU busy."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(measured_load, address, model, tta, files, seconds) for _ in range(processes)]
        return sum(calls / took for calls, took in (run.result() for run in runs))
