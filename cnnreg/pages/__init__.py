"""Self-contained HTML pages. Templates extend `base.html`, and all text is escaped."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from cnnreg.errors import NotFoundError, UsageError
from cnnreg.images import read_image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_THUMBNAIL = 192  # pixels


def check_destination(path: Path) -> None:
    """Refuse before the work, not after it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report is a web page, so its name ends in .html, unlike {path}")
    if not path.parent.is_dir():
        raise NotFoundError(f"there is no folder {path.parent} to write the report in")


def write_page(path: Path, template: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    path.write_text(environment.get_template(template.name).render(values), "utf-8", errors="replace")


def image_uri(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return _data_uri("image/jpeg", file)


def thumbnail_uri(content: bytes) -> str:
    """Of an encoded image, without its metadata."""
    picture = read_image(content, _THUMBNAIL)
    zoom = _THUMBNAIL / max(picture.width, picture.height)
    width, height = (max(1, round(side * zoom)) for side in (picture.width, picture.height))
    return image_uri(Image.fromarray(picture.resized(width, height)))


def figure_uri(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return _data_uri("image/svg+xml", file)


def _data_uri(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
