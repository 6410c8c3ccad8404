"""Resident megabytes of a JPEG pipeline whose consumer stalls: memory_case.py FOLDER FILES."""

import itertools
import json
import sys
import time
from pathlib import Path

from flowtrain.dataflow import AugmentImageComponent, BatchData, ImageFromFile, PrefetchData, imgaug


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


paths = itertools.islice(itertools.cycle(map(str, Path(sys.argv[1]).iterdir())), int(sys.argv[2]))
ds = AugmentImageComponent(ImageFromFile(paths, True), [imgaug.GoogleNetRandomCropAndResize()])
batches = iter(PrefetchData(BatchData(ds, 128), 2))
for _ in itertools.islice(batches, 12):
    pass
sizes = []
for pause in (2, 4):
    time.sleep(pause)
    sizes.append(resident())
print("result:", json.dumps(sizes))
