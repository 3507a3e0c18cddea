import os

import pytest
from hypothesis import settings

from tests.support import SHARED_DATA

pytest_plugins = ["tests.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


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
