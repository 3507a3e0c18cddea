"""Where torchvision's IMAGENET1K_V1 weights are published."""

from dataclasses import dataclass
from typing import NamedTuple

HUB = "https://huggingface.co"
TORCHVISION = "https://download.pytorch.org/models"
LICENCE = "BSD-3-Clause (torchvision); trained on ImageNet, which has its own terms"


class HubFile(NamedTuple):
    model: str
    commit: str
    path: str


@dataclass(frozen=True)
class PublishedFile:
    filename: str  # in a cache and on a mirror
    url: str
    sha256: str  # whole, or the start of it that torchvision puts in a file's name
    on_hub: HubFile | None = None

    def matches(self, sha256: str) -> bool:
        return sha256.startswith(self.sha256)


def _torchvision(stem: str, sha256: str) -> PublishedFile:
    filename = f"{stem}-{sha256[:8]}.pth"
    return PublishedFile(filename, f"{TORCHVISION}/{filename}", sha256)


def _hub(model: str, commit: str, sha256: str) -> PublishedFile:
    file = HubFile(f"timm/{model}.tv_in1k", commit, "model.safetensors")
    url = f"{HUB}/{file.model}/resolve/{commit}/{file.path}"
    return PublishedFile(f"{model}-{sha256[:8]}.safetensors", url, sha256, file)


# A network's files all hold the same weights. They are tried in this order.
PUBLISHED: dict[str, tuple[PublishedFile, ...]] = {
    "alexnet": (
        _torchvision("alexnet-owt", "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02"),
    ),
    "vgg11": (_torchvision("vgg11", "8a719046"),),
    "vgg13": (_torchvision("vgg13", "19584684"),),
    "vgg16": (
        _hub(
            "vgg16",
            "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
            "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        ),
        _torchvision("vgg16", "397923af"),
    ),
    "vgg19": (_torchvision("vgg19", "dcbb9e9d"),),
    "vgg11-bn": (_torchvision("vgg11_bn", "6002323d"),),
    "vgg13-bn": (_torchvision("vgg13_bn", "abd245e5"),),
    "vgg16-bn": (_torchvision("vgg16_bn", "6c64b313"),),
    "vgg19-bn": (_torchvision("vgg19_bn", "c79401a0"),),
    "googlenet": (_torchvision("googlenet", "1378be20"),),
    "resnet18": (
        _hub(
            "resnet18",
            "bbd144b3e5565108aad885f145491d11bc6ce807",
            "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
        ),
        _torchvision("resnet18", "f37072fd"),
    ),
    "resnet34": (
        _hub(
            "resnet34",
            "1b7b21cca82ff974d341713f777bf740c2db38c4",
            "0bb82595a564991a9d424708b33f5d843f5aaed7f6c0886ff10849ff97022235",
        ),
        _torchvision("resnet34", "b627a593"),
    ),
    "resnet50": (
        _hub(
            "resnet50",
            "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
            "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
        ),
        _torchvision("resnet50", "0676ba61"),
    ),
    "resnet101": (_torchvision("resnet101", "63fe2227"),),
    "resnet152": (_torchvision("resnet152", "394f9c45"),),
}
