"""One library on one data pipeline: dataflow_case.py LIBRARY WORK WORKERS DATA. Prints examples/s.

WORK is "arrays" (shuffle, batch 128), "augment" (and pad, random crop, flip) or "jpeg" (Inception
crop to 224, flip). DATA is an .npz file, or a folder of JPEGs. The library "packed" is flowtrain on
records of those JPEGs, at most 256 pixels a side. "paired" prints flowtrain's ratios to NumPy.
"""

import atexit
import itertools
import math
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BATCH = 128


def forever(make_pass):
    while True:
        yield from make_pass()


def flowtrain(work, workers, data, source=None):
    from flowtrain import dataflow as df
    from flowtrain.dataflow import imgaug

    if work == "jpeg":
        recipe = [imgaug.GoogleNetRandomCropAndResize(), imgaug.Flip(horiz=True)]
        ds = df.AugmentImageComponent(source or df.ImageFromFile(data, shuffle=True), recipe)
    else:
        ds = df.DataFromArrays(data, shuffle=True)
    if work == "augment":
        recipe = [imgaug.CenterPaste(32), imgaug.RandomCrop(28), imgaug.Flip(horiz=True)]
        ds = df.AugmentImageComponent(ds, recipe)
    ds = df.RepeatedData(df.BatchData(ds, BATCH, remainder=False), -1)
    return iter(df.PrefetchData(ds, workers) if workers else ds)


def packed(work, workers, data):
    from flowtrain import dataflow as df

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    path = Path(folder, "images.array_record")
    count = df.write_array_record(df.ImageFromFile(sorted(set(data))), path, max_side=256)
    source = df.DataFromArrayRecord([path] * (len(data) // count), shuffle=True)
    return flowtrain(work, workers, data, source)


def pad(image):
    """Quicker than np.pad and than Tensorpack's CenterPaste."""
    padded = np.zeros((32, 32, 1), np.uint8)
    padded[2:30, 2:30] = image
    return padded


def tensorpack(work, workers, data):
    import cv2
    from tensorpack import dataflow as df
    from tensorpack.dataflow import imgaug

    cv2.setNumThreads(1)
    if work == "jpeg":
        crop = imgaug.GoogleNetRandomCropAndResize(interp=cv2.INTER_LINEAR)
        ds = df.MapData(
            df.DataFromList([[p] for p in data], shuffle=True), lambda p: [cv2.imread(p[0])]
        )
        ds = df.AugmentImageComponent(ds, [crop, imgaug.Flip(horiz=True)], copy=False)
    else:
        ds = df.DataFromList(
            [list(pair) for pair in zip(*data.values(), strict=True)], shuffle=True
        )
    if work == "augment":
        recipe = [imgaug.MapImage(pad), imgaug.RandomCrop(28), imgaug.Flip(horiz=True)]
        ds = df.AugmentImageComponent(ds, recipe, copy=False)
    ds = df.BatchData(ds, BATCH)
    ds = df.MultiProcessRunnerZMQ(ds, workers, hwm=2) if workers else ds
    ds.reset_state()
    return forever(ds.__iter__)


def inception_box(rows, columns):
    for _ in range(10):
        area, ratio = rows * columns * random.uniform(0.08, 1), random.uniform(0.75, 4 / 3)
        height, width = int(math.sqrt(area / ratio)), int(math.sqrt(area * ratio))
        if height <= rows and width <= columns:
            top, left = random.randint(0, rows - height), random.randint(0, columns - width)
            return left, top, left + width, top + height
    return 0, 0, columns, rows


class Examples:
    """One example at a time, as PyTorch and Grain ask for them."""

    def __init__(self, work, data, pillow):
        self.work, self.data, self.pillow = work, data, pillow

    def __len__(self):
        return len(self.data if self.work == "jpeg" else self.data["label"])

    def __getitem__(self, index):
        if self.work == "arrays":
            return self.data["image"][index], self.data["label"][index]
        if self.work == "jpeg":
            image, label = self.jpeg(self.data[index]), 0
        else:
            padded, (top, left) = pad(self.data["image"][index]), random.choices(range(5), k=2)
            image, label = padded[top : top + 28, left : left + 28], self.data["label"][index]
        return (image[:, ::-1] if random.random() < 0.5 else image).copy(), label

    def jpeg(self, path):
        if self.pillow:
            from PIL import Image

            image = Image.open(path).convert("RGB")
            return np.asarray(
                image.resize((224, 224), Image.BILINEAR, inception_box(*image.size[::-1]))
            )
        import cv2

        image = cv2.imread(path)
        left, top, right, bottom = inception_box(*image.shape[:2])
        return cv2.resize(image[top:bottom, left:right], (224, 224))


def pytorch(work, workers, data):
    from torch.utils.data import DataLoader

    options = {"num_workers": workers, "persistent_workers": bool(workers), "drop_last": True}
    return forever(DataLoader(Examples(work, data, pillow=True), BATCH, True, **options).__iter__)


def grain(work, workers, data):
    import grain

    ds = (
        grain.MapDataset.source(Examples(work, data, pillow=False)).shuffle(0).repeat().batch(BATCH)
    )
    return iter(ds.to_iter_dataset(grain.ReadOptions(workers, 2 * workers)))


def spdl(work, workers, data):
    """SPDL's threads, with its FFmpeg decoder, which also crops, scales and flips."""
    import spdl.io
    from PIL import Image

    def load(path):
        with Image.open(path) as header:
            left, top, right, bottom = inception_box(*header.size[::-1])
        crop = f"crop={right - left}:{bottom - top}:{left}:{top}"
        steps = [crop, "scale=224:224:flags=fast_bilinear", *["hflip"] * (random.random() < 0.5)]
        filters = ",".join([*steps, "format=pix_fmts=rgb24"])
        return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=filters)

    def batch(paths):
        return spdl.io.to_numpy(spdl.io.convert_frames([load(path) for path in paths]))

    return spdl_pipeline(batch, workers, data)


def spdl_opencv(work, workers, data):
    """SPDL's threads, with the same OpenCV code as Grain runs."""
    examples = Examples(work, data, pillow=False)
    return spdl_pipeline(
        lambda indices: np.stack([examples[i][0] for i in indices]), workers, range(len(data))
    )


def spdl_pipeline(make_batch, workers, items):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(forever(lambda: random.sample(items, len(items))))
    builder = builder.aggregate(BATCH).pipe(make_batch, concurrency=workers).add_sink(2)
    pipeline = builder.build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


def dali(work, workers, data):
    """DALI on the CPU. Its decoder is given the crop, and decodes only that part of the file."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None, seed=0)
    def images():
        files, _ = fn.readers.file(files=data, random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1.0])
        resized = fn.resize(crops, size=[224, 224], antialias=False)
        return fn.flip(resized, horizontal=fn.random.coin_flip())

    pipeline = images()
    while True:
        yield pipeline.run()[0].as_array()


def numpy(work, workers, data):
    rng, rows = np.random.default_rng(0), np.arange(BATCH)
    while True:
        order = rng.permutation(len(data["label"]))
        for indices in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            images = data["image"][indices]
            if work == "augment":
                padded = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))
                windows = np.lib.stride_tricks.sliding_window_view(padded, (28, 28, 1), (1, 2, 3))
                images = windows[rows, *rng.integers(5, size=(2, BATCH)), 0]
                flipped = rng.random(BATCH) < 0.5
                images[flipped] = images[flipped, :, ::-1]
            yield images, data["label"][indices]


def paired(work, data):
    """flowtrain's speed over NumPy's, a pass each in turn, so that noise falls on both alike."""
    rivals, ratios = (numpy(work, 0, data), flowtrain(work, 0, data)), []
    for _ in range(21):
        seconds = []
        for batches in rivals:
            began = time.perf_counter()
            for _ in itertools.islice(batches, len(data["label"]) // BATCH):
                pass
            seconds.append(time.perf_counter() - began)
        ratios.append(seconds[0] / seconds[1])
    return ratios[1:]


def main(library, work, workers, source):
    data = (
        sorted(map(str, Path(source).iterdir())) * 30 if work == "jpeg" else dict(np.load(source))
    )
    if library == "paired":
        print("result:", paired(work, data))
        return
    batches = globals()[library](work, int(workers), data)
    for _ in itertools.islice(batches, 4):
        pass
    seconds, began, count = 4 if work == "jpeg" else 1, time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds or count % 2:  # workers come in pairs
        next(batches)
        count += 1
    print("result:", count * BATCH / elapsed, flush=True)
    if library.startswith("spdl"):
        batches.close()  # its threads would keep the process alive


if __name__ == "__main__":
    main(*sys.argv[1:])
