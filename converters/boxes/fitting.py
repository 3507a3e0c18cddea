"""The head's training loop."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cnnreg.converters.boxes.feature_cache import BACKGROUND, FeatureCache
from cnnreg.converters.boxes.network import BoxHead
from cnnreg.errors import CnnregError

BATCH_SIZE = 8
RATE = 1e-2
WEIGHT_DECAY = 0.1
EPOCHS = 8
FEWEST_STEPS = 400
NEGATIVES_PER_POSITIVE = 3
FEWEST_NEGATIVES = 16


def usual_epochs(cache: FeatureCache) -> int:
    return max(EPOCHS, FEWEST_STEPS // cache.batch_count(BATCH_SIZE))


def fit(
    head: BoxHead,
    cache: FeatureCache,
    epochs: int,
    seed: int,
    device: torch.device,
    remark: Callable[[str], None],
) -> None:
    """Leaves the head on the CPU, in eval mode."""
    random, steps = np.random.default_rng(seed), cache.batch_count(BATCH_SIZE)
    head.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, total_steps=epochs * steps + 1, pct_start=0.15
    )
    for epoch in range(1, epochs + 1):
        totals = torch.zeros(2, device=device)
        for batch in cache.batches(BATCH_SIZE, random):
            features, objects, extents = (torch.from_numpy(part).to(device) for part in batch)
            logits, predicted = head(features.float().permute(0, 3, 1, 2))
            losses = torch.stack([class_loss(logits, objects.long()), box_loss(predicted, extents, objects)])
            optimizer.zero_grad()
            losses.sum().backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
            totals += losses.detach() / steps
        if not totals.isfinite().all():
            raise CnnregError("the loss is not finite, so nothing was registered; try another --seed")
        if epoch % -(-epochs // 10) == 0:
            remark(f"Epoch {epoch}/{epochs}: class loss {totals[0]:.3f}, box loss {totals[1]:.3f}")
    head.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def class_loss(logits: Tensor, objects: Tensor) -> Tensor:
    """Over the objects' cells and, as in OverFeat, each image's worst-scoring background cells."""
    losses = functional.cross_entropy(logits, objects, reduction="none").flatten(1)
    positive = objects.flatten(1) != BACKGROUND
    hardest_first = losses.masked_fill(positive, 0).sort(descending=True).values
    wanted = (NEGATIVES_PER_POSITIVE * positive.sum(1, keepdim=True)).clamp(min=FEWEST_NEGATIVES)
    negative = torch.arange(losses.shape[1], device=losses.device) < wanted
    return ((losses * positive).sum() + (hardest_first * negative).sum()) / (
        positive.sum() + FEWEST_NEGATIVES
    )


def box_loss(predicted: Tensor, extents: Tensor, objects: Tensor) -> Tensor:
    """Absolute rather than the paper's squared error, which a cell between two objects would dominate."""
    positive = objects != BACKGROUND
    errors = (predicted.permute(0, 2, 3, 1) - extents).abs()
    # A centre that is off by a tenth of the box costs as much overlap as a size that is off by a fifth.
    return ((2 * errors[..., :2] + errors[..., 2:]).sum(-1) * positive).sum() / positive.sum().clamp(min=1)
