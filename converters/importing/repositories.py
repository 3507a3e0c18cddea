"""A model's files, from the Hugging Face hub or a folder, and what is known of where they came from."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from cnnreg.converters.configs import CONFIG, CONFIG_FILES, Config, read_config
from cnnreg.errors import (
    AccessError,
    CnnregError,
    InputError,
    NotFoundError,
    UnavailableError,
    UsageError,
    first_line,
)

SCHEME = "hf://"

_ADDRESS = re.compile(rf"{SCHEME}(?P<model>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w./-]+))?/?")
_CARD = "README.md"
# In order of preference. No file that holds a repository's code is ever fetched.
_WEIGHTS = (
    ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    ("open_clip_model.safetensors", "model.pth", "pytorch_model.pth"),
)


class Repository(NamedTuple):
    folder: Path
    config: Config
    weights: list[Path]
    name: str  # OWNER/MODEL where that is known, else the folder's
    commit: str | None

    @property
    def source(self) -> str:
        return f"{SCHEME}{self.name}@{self.commit}" if "/" in self.name else self.name

    @property
    def licence(self) -> str | None:
        """As its model card states it, or else its config."""
        path = self.folder / _CARD
        try:
            card: Any = hub.ModelCard(path.read_text("utf-8-sig")).data if path.is_file() else {}
        except Exception as error:  # YAML's errors, or the card's own
            raise InputError(f"{path} can't be read, so give --licence: {first_line(error)}") from None
        stated = card.get("license_name") or card.get("license")
        stated = stated or self.config.settings.get("pretrained_cfg", {}).get("license")
        return ", ".join(map(str, stated)) if isinstance(stated, list) else stated and str(stated)


def download(address: str) -> Repository:
    """Fetch hf://OWNER/MODEL[@REVISION] into the hub's own cache: its settings, then one set of weights."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise UsageError(f"{address[:200]!r} is not of the form {SCHEME}OWNER/MODEL[@REVISION]")
    with disable_progress_bars():
        folder = _snapshot(parts["model"], parts["revision"], (*CONFIG_FILES, _CARD))
    _config(folder, address)
    for patterns in _WEIGHTS:
        _snapshot(parts["model"], folder.name, patterns)
        if _matching(folder, patterns):
            break
    return open_folder(folder)


def open_folder(folder: Path) -> Repository:
    """Find a folder's config and weights, and its name and commit if the hub's client downloaded it."""
    folder = folder.resolve()
    name, commit = folder.name, None
    note = folder / ".cache" / "huggingface" / "download" / f"{CONFIG}.metadata"  # from `hf download`
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        name, commit = folder.parents[1].name.removeprefix("models--").replace("--", "/", 1), folder.name
    elif note.is_file():
        commit = note.read_text("utf-8").partition("\n")[0]
    config = _config(folder, name)
    if not (weights := next(filter(None, (_matching(folder, each) for each in _WEIGHTS)), None)):
        raise InputError(f"{name} has no model.safetensors or pytorch_model.bin beside its {CONFIG}")
    return Repository(folder, config, weights, name, commit)


def _config(folder: Path, name: str) -> Config:
    if config := read_config(folder):
        return config
    raise InputError(
        f"{name} has no {CONFIG} from timm or Transformers: export the model to ONNX, and import that"
    )


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _snapshot(model: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    try:
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=list(patterns)))
    except hub_errors.GatedRepoError:
        raise AccessError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except hub_errors.HFValidationError as error:
        raise UsageError(first_line(error)) from None
    except Exception as error:  # the client, its transport and its storage have no base of errors in common
        raise _failure(error, model, revision) from None


def _failure(error: Exception, model: str, revision: str | None) -> CnnregError:
    """Name the cause. It goes by the status, since a mirror doesn't send the hub's own error codes."""
    if not isinstance(error, hub_errors.HfHubHTTPError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    status = error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None
    if status == 404 and revision and not isinstance(error, hub_errors.RepositoryNotFoundError):
        return NotFoundError(f"the hub has no revision {revision!r} of {model}: check it, or leave it out")
    if status in (401, 403, 404):
        return NotFoundError(
            f"the hub doesn't offer {model} ({status}): check the name, or set HF_TOKEN if it is private"
        )
    return UnavailableError(
        f"can't download {model} ({first_line(error)}): try again, or give a downloaded folder"
    )
