import pytest

from tests.images.generated import generate
from tests.support import SHARED_DATA


@pytest.fixture(scope="session")
def formats(tmp_path_factory):
    """The folder of real files in every format, or of generated ones where that is absent."""
    real = SHARED_DATA / "formats"
    return real if real.is_dir() else generate(tmp_path_factory.mktemp("formats"))
