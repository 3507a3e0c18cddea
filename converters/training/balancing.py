"""Making a rare class count as much as a common one."""

import torch
from torch import Tensor


def logit_offsets(classes: Tensor, margin: float) -> Tensor:
    """What to add to the logits in the loss, so that without it they treat all classes as equally common.

    It is the log prior of logit adjustment (Menon et al. 2021), less `margin` over the root of the class's
    size. Equal classes give zeros.
    """
    counts = torch.bincount(classes).clamp(min=1).float()
    offsets = counts.log() - margin * counts.rsqrt()
    return offsets - offsets.max()
