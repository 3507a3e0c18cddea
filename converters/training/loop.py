"""Stochastic gradient descent by a recipe."""

import math
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from cnnreg.converters.networks import Network
from cnnreg.converters.training.balancing import logit_offsets
from cnnreg.converters.training.checkpoints import Checkpoints
from cnnreg.converters.training.examples import Positions, chunked
from cnnreg.converters.training.feeds import Feed
from cnnreg.converters.training.progress import progress_bar
from cnnreg.converters.training.recipes import Recipe
from cnnreg.converters.training.weights import constrain, weighted_layers
from cnnreg.converters.training.world import World, upload
from cnnreg.errors import CnnregError, UsageError
from cnnreg.service.evaluation.metrics import balanced_accuracy

_STEPS_BETWEEN_LOOKS = 10  # reading the loss makes the CPU wait for the GPU
_CHUNKS_FOR_STATISTICS = 10


class Epoch(msgspec.Struct, frozen=True):
    """A point on the curves. Training figures are over the augmented views, as the weights changed."""

    epoch: int
    rate: float
    loss: float
    accuracy: float
    val_loss: float
    val_accuracy: float
    seconds: float
    val_balanced_accuracy: float | None = None  # which format 1 lacks

    def __str__(self) -> str:
        return (
            f"loss {self.loss:.3f}, accuracy {self.accuracy:.1%}; "
            f"held out: loss {self.val_loss:.3f}, accuracy {self.val_accuracy:.2%}, "
            f"balanced {self.val_balanced_accuracy:.2%}; {self.seconds:.0f} s"
        )


class Measurement(NamedTuple):
    loss: float
    accuracy: float
    balanced: float
    answers: Tensor


class Trainer:
    """Each epoch draws its randomness from the seed and its number, so a resumed run is the same run."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        seed: int,
        world: World,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self.model = model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.recipe, self.seed, self.world, self.checkpoints = recipe, seed, world, checkpoints
        self.curves: list[Epoch] = []
        # The held-out images' top classes, in each epoch that may be kept.
        self.answers: dict[int, Tensor] = {}
        self._best_weights: dict[str, Tensor] = {}
        self._optimizer = torch.optim.SGD(
            _parameter_groups(model, recipe), recipe.rate, recipe.momentum, weight_decay=recipe.weight_decay
        )
        self._scaler = torch.GradScaler(world.device.type, enabled=world.low_precision == torch.float16)
        self._offsets = torch.zeros(())
        self._objective: nn.Module = _Objective(model, recipe.auxiliary_weight)
        if world.size > 1:
            self._objective = DistributedDataParallel(self._objective)

    @property
    def kept(self) -> Epoch:
        """The epoch whose weights the model ends with."""
        eligible = [self.curves[number - 1] for number in self.answers] or self.curves[-1:]
        return max(eligible, key=lambda epoch: (epoch.val_balanced_accuracy, -epoch.val_loss))

    def fit(self, training: Feed, validation: Feed, remark: Callable[[str], None]) -> None:
        if self.recipe.balance:
            self._offsets = logit_offsets(training.classes, self.recipe.margin).to(self.world.device)
        if saved := self.world.from_leader(self.checkpoints and self.checkpoints.load()):
            self._restore(saved, validation)
            remark(f"Resuming after epoch {len(self.curves)}")
        elif self.checkpoints:
            self.checkpoints.keep_epoch(0, self.model.state_dict())
        for number in range(len(self.curves) + 1, self.recipe.epochs + 1):
            started, rate = time.monotonic(), self.recipe.rate_at((number - 1) / self.recipe.epochs)
            figures = self._train(training, number)
            self._refresh_batch_statistics(training, number)
            held_out = self.measure(validation)
            seconds = time.monotonic() - started
            self.curves.append(
                Epoch(number, rate, *figures, held_out.loss, held_out.accuracy, seconds, held_out.balanced)
            )
            self._consider(number, held_out.answers)
            if self.checkpoints:
                self.checkpoints.keep_epoch(number, self.model.state_dict())
                self.checkpoints.save(self._state())
            remark(f"Epoch {number}/{self.recipe.epochs}: {self.curves[-1]}")
        if self._best_weights:
            self.model.load_state_dict(self._best_weights)
        self.model.zero_grad()
        self.model.eval().to("cpu", memory_format=torch.contiguous_format)

    @torch.no_grad()
    def measure(self, feed: Feed) -> Measurement:
        """Score the feed's images in full precision, as the exported graph will."""
        self.model.eval()
        if self.world.size > 1:  # each process has its own batch statistics; the leader's are the ones kept
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        chunks = chunked(self._my_share(np.arange(len(feed))), self.recipe.chunk)
        totals = torch.zeros(3, dtype=torch.float64, device=self.world.device)
        answers = [torch.zeros(0, dtype=torch.long, device=self.world.device)]
        with progress_bar("Held out", sum(map(len, chunks)), hidden=not self.world.leads) as bar:
            for chunk, inputs in zip(chunks, feed.inputs(chunks, 0), strict=True):
                logits = self.model(inputs)
                totals += _tally(logits, upload(feed.classes[chunk], self.world.device))
                answers.append(logits.argmax(1))
                bar.update(len(chunk))
        mine = torch.zeros_like(feed.classes, device=self.world.device)
        mine[self.world.rank :: self.world.size] = torch.cat(answers)
        every = self.world.sum(mine).cpu()
        balanced = balanced_accuracy(feed.classes.numpy(), (every == feed.classes).numpy())
        return Measurement(*self._means(totals), balanced, every)

    def _consider(self, number: int, answers: Tensor) -> None:
        """Enter the epoch whose weights the model now has among those that may be kept."""
        if self.recipe.keep == "last":
            self.answers = {number: answers}
        elif number >= self.recipe.keep_from * self.recipe.epochs:
            self.answers[number] = answers
            if self.kept.epoch == number:
                self._best_weights = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}

    def _train(self, feed: Feed, epoch: int) -> tuple[float, float]:
        recipe, world = self.recipe, self.world
        torch.manual_seed(int(np.random.default_rng([self.seed, epoch, world.rank]).integers(2**63)))
        batches = chunked(np.random.default_rng([self.seed, epoch]).permutation(len(feed)), recipe.batch_size)
        if len(batches[-1]) < world.size:
            raise UsageError(f"batches of {len(batches[-1])} can't be shared by {world.size} processes")
        plan = [chunked(self._my_share(batch), recipe.chunk) for batch in batches]
        inputs = feed.inputs([chunk for chunks in plan for chunk in chunks], epoch)
        totals = torch.zeros(3, dtype=torch.float64, device=world.device)
        self.model.train()
        with progress_bar(f"Epoch {epoch}/{recipe.epochs}", len(feed), hidden=not world.leads) as bar:
            for step, (batch, chunks) in enumerate(zip(batches, plan, strict=True)):
                totals += self._accumulate_gradient(feed, chunks, inputs, world.size / len(batch))
                self._step((epoch - 1 + step / len(batches)) / recipe.epochs)
                bar.update(len(batch))
                if step % _STEPS_BETWEEN_LOOKS == 0:
                    bar.set_postfix_str(f"loss {self._means(totals)[0]:.3f}", refresh=False)
        return self._means(totals)

    @torch.no_grad()
    def _refresh_batch_statistics(self, feed: Feed, epoch: int) -> None:
        """Running averages trail the weights; after a short epoch, far enough to ruin the answers."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(feed))
        chunks = chunked(order, min(self.recipe.chunk, self.recipe.batch_size))[:_CHUNKS_FOR_STATISTICS]
        update_bn(feed.inputs(chunks, epoch), self.model)

    def _accumulate_gradient(
        self, feed: Feed, chunks: list[Positions], inputs: Iterator[Tensor], weight: float
    ) -> Tensor:
        objective, precision = self._objective, self.world.low_precision
        tallies = []
        for chunk in chunks:
            images, classes = next(inputs), upload(feed.classes[chunk], self.world.device)
            alone = isinstance(objective, DistributedDataParallel) and chunk is not chunks[-1]
            with objective.no_sync() if alone else nullcontext():  # type: ignore[operator]
                with torch.autocast(self.world.device.type, precision, enabled=precision is not None):
                    loss, logits = objective(images, classes, self._offsets)
                self._scaler.scale(loss * weight).backward()
            tallies.append(_tally(logits.detach().float(), classes))
        return torch.stack(tallies).sum(0)

    def _step(self, progress: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["factor"] * self.recipe.rate_at(progress)
            group["momentum"] = self.recipe.momentum_at(progress)
        if self.recipe.max_gradient:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.max_gradient)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        constrain(self.model, self.recipe)

    def _my_share(self, positions: Positions) -> Positions:
        return positions[self.world.rank :: self.world.size]

    def _means(self, totals: Tensor) -> tuple[float, float]:
        """Over all processes, so that a diverged run stops in all of them at once."""
        loss, correct, count = self.world.sum(totals).tolist()
        if not math.isfinite(loss):
            raise self._diverged(loss)
        return loss / count, correct / count

    def _diverged(self, loss: float) -> CnnregError:
        done, lower = len(self.curves), f"--rate {self.recipe.rate / 10:g}"
        advice = f"lower the rate ({lower}) or approach it slowly (--set warm-up=0.1)"
        if kept := self.world.from_leader(self.checkpoints and self.checkpoints.latest):
            advice = f"to carry on from epoch {done}, add {lower} --resume {shlex.quote(str(kept))}"
        return CnnregError(f"the loss became {loss} in epoch {done + 1}, so training stopped; {advice}")

    def _state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "best": self._best_weights,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "answers": self.answers,
            "curves": msgspec.to_builtins(self.curves),
        }

    def _restore(self, state: dict[str, Any], validation: Feed) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.curves = msgspec.convert(state["curves"], list[Epoch])
        if "answers" in state:
            self._best_weights, self.answers = state["best"], state["answers"]
        else:
            self._measure_format_1(state, validation)
        self.model.load_state_dict(state["model"])

    def _measure_format_1(self, state: dict[str, Any], validation: Feed) -> None:
        """Recompute the answers that a checkpoint of format 1 lacks, from its best and last weights."""
        best = max(self.curves, key=lambda epoch: (epoch.val_accuracy, -epoch.val_loss))
        for number, weights in {best.epoch: state["best"], len(self.curves): state["model"]}.items():
            if weights:
                self.model.load_state_dict(weights)
                found, epoch = self.measure(validation), self.curves[number - 1]
                self.curves[number - 1] = msgspec.structs.replace(epoch, val_balanced_accuracy=found.balanced)
                self._consider(number, found.answers)


class _Objective(nn.Module):
    """The summed loss, the auxiliary heads' included, and the logits."""

    def __init__(self, model: nn.Module, auxiliary_weight: float) -> None:
        super().__init__()
        self.model, self.auxiliary_weight = model, auxiliary_weight

    def forward(self, inputs: Tensor, classes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        logits, auxiliary = (
            model.with_auxiliary(inputs) if isinstance(model, Network) else (model(inputs), [])
        )
        main, *others = (
            functional.cross_entropy(x + offsets, classes, reduction="sum") for x in (logits, *auxiliary)
        )
        return main + self.auxiliary_weight * sum(others), logits


def _tally(logits: Tensor, classes: Tensor) -> Tensor:
    """The summed loss, the right answers, and the count."""
    loss = functional.cross_entropy(logits, classes, reduction="sum")
    return torch.stack([loss, (logits.argmax(1) == classes).sum(), loss.new_full((), len(classes))])


def _parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    output = (
        model.get_submodule(model.output_name) if isinstance(model, Network) else weighted_layers(model)[-1]
    )
    groups: dict[float, list[Tensor]] = {}
    for layer in model.modules():
        usual = recipe.conv_rate if isinstance(layer, nn.Conv2d) else 1
        groups.setdefault(recipe.output_rate if layer is output else usual, []).extend(
            layer.parameters(False)
        )
    return [{"params": members, "factor": factor} for factor, members in groups.items() if members]
