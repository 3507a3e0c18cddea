import os
import signal
from collections import Counter

import pytest
from hypothesis import settings

from cnnreg.service.inference.devices import choose_devices
from tests.support import SHARED_DATA

# Tests run side by side, and torch's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell starts background jobs with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    """Say in one line what was left out, and why."""
    skipped = terminalreporter.stats.get("skipped", [])
    if reasons := Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped):
        terminalreporter.line("Left out: " + "; ".join(f"{n} as {why}" for why, n in reasons.most_common()))


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_the_users_registry(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith("CNNREG_")]:
            patch.delenv(variable)
        patch.setenv("CNNREG_REGISTRY", str(tmp_path_factory.mktemp("default-registry")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real test data is not beside the checkout, in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    if request.param not in ["cpu", *choose_devices("auto")]:
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(scope="session")
def tolerance(device):
    """In a probability. A GPU resizes in one pass instead of two, and computes in half precision."""
    return 1e-5 if device == "cpu" else 1e-2
