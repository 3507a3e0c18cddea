"""What people write without a server. Each gives images a second, once warm, with random weights."""

import io
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torchvision
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import functional as tv

from cnnreg.service.inference.devices import usable_cores

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SCALES = (224, 256, 384, 480, 640)


class Scripts:
    def __init__(self, network, device, seconds):
        self._device, self._seconds, self._on_gpu = device, seconds, device != "cpu"
        self._dtype = torch.float16 if self._on_gpu else torch.float32
        self._views_a_batch = 256 if self._on_gpu else 10
        model = torchvision.models.get_model(network).eval().requires_grad_(False)
        self._model = model.to(device, self._dtype, memory_format=torch.channels_last)

    def stock(self, files, tta):
        """A DataLoader with a worker on every core but one."""
        torch.backends.cudnn.benchmark = True
        workers = max(1, usable_cores() - 1)
        loader = torch.utils.data.DataLoader(
            _Photos(files, tta),
            self._batch(tta),
            num_workers=workers,
            pin_memory=self._on_gpu,
            multiprocessing_context="fork",
        )
        batches = (views.to(self._device, non_blocking=True) for views in loader)
        return self._rate((self._top_five(self._model, views) for views in batches), warm_up=3 * workers)

    def expert(self, files, tta):
        """nvJPEG and crops on the GPU from two feeder threads, into a frozen, fused network."""
        torch.backends.cudnn.benchmark = True
        model = torch.jit.optimize_for_inference(torch.jit.script(self._model))
        encoded = itertools.cycle([torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files])

        def feed(jpegs):
            stream = torch.cuda.Stream() if self._on_gpu else None
            with torch.cuda.stream(stream):
                images = decode_jpeg(jpegs, ImageReadMode.RGB, self._device)
                views = _normalized(torch.stack([_crops(image, tta) for image in images]), self._dtype)
            if stream:
                stream.synchronize()
            return views

        def answers(feeders):
            ahead = []
            while True:
                ahead.append(feeders.submit(feed, list(itertools.islice(encoded, self._batch(tta)))))
                if len(ahead) > 2:
                    yield self._top_five(model, ahead.pop(0).result())

        with ThreadPoolExecutor(2) as feeders:
            return self._rate(answers(feeders), warm_up=5)

    def multi_scale(self, files):
        """One image at a time, each scale with its mirror."""
        torch.backends.cudnn.benchmark = False  # it would search again for every new size

        def answer(file):
            image, votes = _decoded(file), []
            for scale in SCALES:
                pixels = _normalized(
                    tv.pil_to_tensor(tv.resize(image, [scale])).to(self._device), self._dtype
                )
                pair = torch.stack([pixels, pixels.flip(-1)]).contiguous(memory_format=torch.channels_last)
                votes.append(self._model(pair).float().softmax(1))
            return torch.cat(votes).mean(0, keepdim=True).topk(5).indices.cpu()

        return self._rate(map(answer, itertools.cycle(files)), warm_up=len(files))

    def _batch(self, tta):
        return self._views_a_batch // (10 if tta == "ten-crop" else 1)

    def _top_five(self, model, views):
        logits = model(views.flatten(0, 1).to(self._dtype, memory_format=torch.channels_last))
        return logits.float().softmax(1).view(*views.shape[:2], -1).mean(1).topk(5).indices.cpu()

    def _rate(self, answers, warm_up):
        for _ in range(warm_up):
            next(answers)
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < self._seconds:
            count += len(next(answers))
        return count / elapsed


class _Photos(torch.utils.data.IterableDataset):
    def __init__(self, files, tta):
        self._files, self._tta = files, tta

    def __iter__(self):
        for file in itertools.cycle(self._files):
            yield _normalized(_crops(_decoded(file), self._tta), torch.float32)


def _decoded(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def _crops(image, tta):
    resized = tv.to_image(tv.resize(image, [256]))
    return torch.stack(tv.ten_crop(resized, [224]) if tta == "ten-crop" else [tv.center_crop(resized, [224])])


def _normalized(pixels, dtype):
    return tv.normalize(tv.to_dtype(pixels, dtype, scale=True), MEAN, STD)
