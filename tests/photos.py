"""Real photos for tests that need no labels: ImageNet's if they are there, or else installed packages'."""

from importlib.util import find_spec
from pathlib import Path

from tests.support import SHARED_DATA


def _images_in(package, folder):
    files = (Path(find_spec(package).origin).parent / folder).iterdir()
    return sorted(path for path in files if path.suffix in (".jpg", ".png"))


INSTALLED = _images_in("sklearn", "datasets/images") + _images_in("skimage", "data")
PHOTOS = sorted(SHARED_DATA.glob("imagenet/images/*")) or INSTALLED
