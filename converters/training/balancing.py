"""Making a rare class count as much as a common one."""

import torch
from torch import Tensor

# In logits, for a class of one image; it falls with the root of the count. A network fits a class of few
# images more tightly than fresh ones will follow, which the prior alone doesn't make up for. Chosen on
# ResNet-18's features of CIFAR-10, with 8 images beside classes of 100.
SMALL_CLASS_MARGIN = 5.0


def logit_offsets(classes: Tensor) -> Tensor:
    """What to add to the logits in the loss, so that without it they treat all classes as equally common.

    It is the log prior of logit adjustment (Menon et al. 2021), less a margin. Equal classes give zeros.
    """
    counts = torch.bincount(classes).clamp(min=1).float()
    offsets = counts.log() - SMALL_CLASS_MARGIN * counts.rsqrt()
    return offsets - offsets.max()
