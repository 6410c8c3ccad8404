"""ILSVRC12 (ImageNet-1k), from a copy on disk."""

import csv
import re
import tarfile
from pathlib import Path

import numpy as np

from flowtrain._util.checks import optional_import

from ..core.files import StrPath
from ..core.node import Classes
from ..vision.sources import ImageFromFile, image_files, list_by_class, subfolders
from .download import split_name

_DEVKIT = "ILSVRC2012_devkit_t12"
_TRUTH = "data/ILSVRC2012_validation_ground_truth.txt"
_SOLUTION = "LOC_val_solution.csv"


class ILSVRC12(ImageFromFile):
    """ImageNet-1k (ILSVRC 2012), read from your own copy on disk.

    Datapoints are `{"image": uint8[H, W, 3], "label": int32}`. The images differ in size, so crop
    or resize them before batching. This needs the `images` extra.

    Args:
        dir: The folder that holds `train` and `val`, either directly or under Kaggle's
            `ILSVRC/Data/CLS-LOC`. `train` has one subfolder for each synset (class). `val` may have
            the same layout. If it is one flat folder of images, `dir` must also hold their labels:
            the official devkit, packed or unpacked, or Kaggle's LOC_val_solution.csv.
        split: "train" or "val".
        shuffle: Whether to shuffle anew for each pass. By default, only "train" is shuffled.
        skip_damaged: Whether to log and leave out unreadable files instead of raising an error.

    Attributes:
        classes: The synset IDs in sorted order. A label is an index into this list.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from flowtrain.dataflow.dataset import ILSVRC12
        >>> for synset in ("n01440764", "n01443537"):  # a tiny stand-in for the real files
        ...     folder = Path("imagenet/train", synset)
        ...     folder.mkdir(parents=True, exist_ok=True)
        ...     Image.new("RGB", (40, 30)).save(folder / f"{synset}_1.JPEG")
        >>> ds = ILSVRC12("imagenet", "train", shuffle=False)
        >>> [(point["image"].shape, ds.classes[point["label"]]) for point in ds]
        [((30, 40, 3), 'n01440764'), ((30, 40, 3), 'n01443537')]
    """

    def __init__(
        self,
        dir: StrPath,
        split: str,
        shuffle: bool | None = None,
        *,
        skip_damaged: bool = False,
    ) -> None:
        root = Path(dir).expanduser()
        nested = root / "ILSVRC/Data/CLS-LOC"
        images = nested if nested.is_dir() else root
        folder = images / split_name(split, ("train", "val"))
        known = subfolders(images / "train") if (images / "train").is_dir() else None
        if split == "train" or subfolders(folder):
            paths, labels, self.classes = list_by_class(folder, known)
        else:
            paths, (source, truth) = image_files(folder), _validation_synsets(root)
            if not truth:
                raise ValueError(f"{source} holds no labels. Replace it with a whole copy.")
            self.classes = known or sorted(set(truth.values()))
            numbers = {synset: number for number, synset in enumerate(self.classes)}
            labels = np.array([_label(path, source, truth, numbers) for path in paths], np.int32)
        self._classes = Classes(str(folder), tuple(self.classes))
        shuffle = split == "train" if shuffle is None else shuffle
        super().__init__(paths, shuffle, labels=labels, skip_damaged=skip_damaged)


def _label(path: str, source: Path, truth: dict[str, str], numbers: dict[str, int]) -> int:
    if (synset := truth.get(Path(path).stem)) is None:
        raise ValueError(
            f"{path} has no label in {source}. Check that this is a whole copy, and that the "
            "image has a name like ILSVRC2012_val_00000001.JPEG."
        )
    if synset not in numbers:
        raise ValueError(f"{path} shows {synset}, for which the train folder has no subfolder.")
    return numbers[synset]


def _validation_synsets(root: Path) -> tuple[Path, dict[str, str]]:
    """The label file, and the synset of each validation image by its name's stem."""
    if (root / _SOLUTION).exists():
        with (root / _SOLUTION).open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file) if len(row) > 1]
        truths = {row[0]: match[0] for row in rows if (match := re.search(r"n\d{8}", row[1]))}
        return root / _SOLUTION, truths
    if (root / _DEVKIT).is_dir():
        with (root / _DEVKIT / "data/meta.mat").open("rb") as meta:
            source = root / _DEVKIT / _TRUTH
            return source, _from_devkit(meta, source.read_bytes())
    if (source := root / f"{_DEVKIT}.tar.gz").exists():
        if not tarfile.is_tarfile(source):
            raise ValueError(f"{source} is empty or damaged. Replace it with a whole copy.")
        with tarfile.open(source) as archive:
            truth = archive.extractfile(f"{_DEVKIT}/{_TRUTH}")
            numbers = truth.read() if truth else b""
            return source, _from_devkit(archive.extractfile(f"{_DEVKIT}/data/meta.mat"), numbers)
    raise FileNotFoundError(
        f"The val folder is flat, so its labels are needed. Put {_DEVKIT}.tar.gz (packed or "
        f"unpacked) or {_SOLUTION} in {root}, or sort the images into one folder for each synset."
    )


def _from_devkit(meta: object, truth: bytes) -> dict[str, str]:
    table = optional_import("scipy.io", "images").loadmat(meta, squeeze_me=True)["synsets"]
    synsets = {int(entry["ILSVRC2012_ID"]): str(entry["WNID"]) for entry in table}
    numbered = enumerate(truth.split(), start=1)
    return {f"ILSVRC2012_val_{index:08d}": synsets[int(number)] for index, number in numbered}
