"""Loading a repository's model with timm or Transformers. Only those libraries' own code runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor, float32, nn

from cnnreg.converters.configs import timm_preprocessing, transformers_preprocessing
from cnnreg.converters.importing.repositories import Repository
from cnnreg.converters.labels import class_names, imagenet_labels
from cnnreg.converters.preprocessing import PreprocessingOptions
from cnnreg.errors import CnnregError, InputError, first_line, listing

# Transformers' architectures whose head serves only pretraining, so that what remains is a backbone.
_BACKBONE_ENDINGS = ("Model", "Backbone", "ForMaskedImageModeling", "ForPreTraining", "WithProjection")


class FrameworkModel(NamedTuple):
    module: nn.Module  # from normalised NCHW images to logits, or a backbone's features
    channels: int
    backbone: bool
    preprocessing: PreprocessingOptions
    transform: Callable[[Image.Image], Tensor] | None  # the framework's own preprocessing
    labels: tuple[str, ...] | None


def load(repository: Repository) -> FrameworkModel:
    try:
        return (
            _load_timm(repository)
            if repository.config.framework == "timm"
            else _load_transformers(repository)
        )
    except CnnregError, MemoryError:
        raise
    except Exception as error:  # a config or weights file can upset a model's constructor in any way
        raise InputError(
            f"{repository.config.framework} can't load {repository.name}: {first_line(error)}"
        ) from error


def _load_timm(repository: Repository) -> FrameworkModel:
    import timm.data

    # Older timm saves the pooling only as a note, and reloads the model with the usual one.
    pooling = repository.config.settings.get("global_pool") or None
    model: Any = timm.create_model(
        f"local-dir:{repository.folder}", pretrained=True, exportable=True, global_pool=pooling
    ).eval()
    if model.num_classes not in (0, saved := model.pretrained_cfg["num_classes"]):
        raise InputError(
            f"{repository.config.path} gives num_classes as both {model.num_classes} and {saved}, "
            "so timm would leave the output layer random: correct it"
        )
    settings = timm.data.resolve_model_data_config(model)
    labels = repository.config.labels()
    if labels is None and (subset := timm.data.infer_imagenet_subset(model)):  # as timm's own tools do
        known = timm.data.ImageNetInfo(subset)
        names = [known.index_to_description(index).split(",")[0] for index in range(known.num_classes())]
        labels = imagenet_labels() if subset == "imagenet-1k" else class_names(names)
    preprocessing = timm_preprocessing(settings, repository.config.path)
    transform = timm.data.create_transform(**settings)
    return FrameworkModel(
        model, settings["input_size"][0], not model.num_classes, preprocessing, transform, labels
    )


def _load_transformers(repository: Repository) -> FrameworkModel:
    import transformers

    config, name = repository.config, repository.name
    (architecture, *_) = config.settings.get("architectures") or ["Model"]
    backbone = "ForImageClassification" not in architecture
    if config.architecture not in transformers.CONFIG_MAPPING or not (
        architecture == "Model" or hasattr(transformers, architecture)
    ):
        raise InputError(
            f"Transformers {transformers.__version__} doesn't know {name}'s {architecture}, of the type "
            f"{config.architecture!r}, and a repository's own code is never run: upgrade Transformers, "
            "or export the model to ONNX and import that"
        )
    if backbone and not architecture.endswith(_BACKBONE_ENDINGS):
        raise InputError(f"{name} is a {architecture}, not an image classifier or a backbone")
    if config.settings.get("problem_type") == "regression" or "quantization_config" in config.settings:
        raise InputError(f"{name} is a regressor or is quantized: give a classifier with float weights")

    local = {"local_files_only": True, "trust_remote_code": False}
    own_class = not backbone or architecture.endswith(("WithProjection", "VisionModel"))
    kind = getattr(transformers, architecture) if own_class else transformers.AutoModel
    with _without_hub_kernels():
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model, report = kind.from_pretrained(
            repository.folder, attn_implementation="eager", dtype=float32, output_loading_info=True, **local
        )
    if model.main_input_name != "pixel_values" and not hasattr(model, "get_image_features"):
        raise InputError(f"{name} is a {architecture}, which takes no images")
    missing = {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}
    if untrained := {key for key in missing if backbone and key.startswith("pooler.")}:
        model.pooler, missing = None, missing - untrained
    if missing:
        raise InputError(
            f"the weights of {name} lack {listing(sorted(missing), 3)}, which would be left random"
        )

    preprocessing, transform = PreprocessingOptions(), None
    if path := config.processor_path():
        processor = transformers.AutoImageProcessor.from_pretrained(repository.folder, backend="pil", **local)
        preprocessing = transformers_preprocessing(_settings(processor), path)

        def transform(image: Image.Image) -> Any:
            return processor(image, return_tensors="pt")["pixel_values"][0]

    channels = getattr(model.config, "num_channels", 3)
    labels = config.labels()
    return FrameworkModel(
        _OneOutput(model, backbone).eval(), channels, backbone, preprocessing, transform, labels
    )


def _settings(processor: Any) -> dict[str, Any]:
    """With its class's defaults, and sizes as plain mappings."""
    settings = processor.to_dict()
    return {
        key: dict(value) if key in ("size", "crop_size") and value else value
        for key, value in settings.items()
    }


class _OneOutput(nn.Module):
    """A Transformers model that gives its logits, or its pooled features, as one plain tensor."""

    def __init__(self, model: Any, backbone: bool) -> None:
        super().__init__()
        self.model, self._backbone = model, backbone
        self._has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, images: Tensor) -> Any:
        if not self._backbone:
            return self.model(pixel_values=images).logits
        outputs = getattr(self.model, "get_image_features", self.model)(pixel_values=images)
        for name in ("image_embeds", "pooler_output"):
            if outputs.get(name) is not None:
                return outputs[name].flatten(1)
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """A config can name a kernel on the hub, which Transformers would download and run."""
    before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        if before is None:
            del os.environ["USE_HUB_KERNELS"]
        else:
            os.environ["USE_HUB_KERNELS"] = before
