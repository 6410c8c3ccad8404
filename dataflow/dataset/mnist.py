"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..core.files import StrPath
from ..sources import DataFromArrays
from .download import download, find, search_path, split_name


class Mnist(DataFromArrays):
    """MNIST, the handwritten digits of LeCun, Cortes and Burges.

    Datapoints are `{"image": uint8[28, 28, 1], "label": int32}`, with labels from 0 to 9. For
    training, use for example `BatchData(Mnist("train"), 128)`.

    Args:
        split: "train" (60,000 images) or "test" (10,000).
        shuffle: Whether to shuffle anew for each pass. By default, only "train" is shuffled.
        dir: A folder with the IDX files, gzipped or not. The cache and the system's data folders
            are searched next. Files that are in none of them are downloaded to `dir`, or to the
            cache if it is None.
    """

    _name = "mnist"
    _url = "https://storage.googleapis.com/cvdf-datasets/mnist"
    _hint = ""
    _checksums: ClassVar[Mapping[str, str]] = {
        "train-images": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    }

    def __init__(self, split: str, shuffle: bool | None = None, dir: StrPath | None = None) -> None:
        prefix = "train" if split_name(split, ("train", "test")) == "train" else "t10k"
        parts = {f"{prefix}-images": 3, f"{prefix}-labels": 1}
        paths = self._paths(parts, dir)
        images, labels = map(_read_idx, paths, parts.values())
        if len(images) != len(labels):
            raise ValueError(
                f"{paths[1]} has {len(labels)} labels for the {len(images)} images in {paths[0]}. "
                "Remove or replace the one that is incomplete."
            )
        arrays = {"image": images[..., None], "label": labels.astype(np.int32)}
        super().__init__(arrays, split == "train" if shuffle is None else shuffle)

    def _paths(self, parts: Mapping[str, int], given: StrPath | None) -> list[Path]:
        folders = search_path(self._name, given)
        names = {part: f"{part}-idx{rank}-ubyte" for part, rank in parts.items()}
        found = {part: find(folders, [f"{name}.gz", name]) for part, name in names.items()}
        missing = {f"{names[part]}.gz": self._checksums[part] for part in parts if not found[part]}
        download(self._url, missing, folders[0], self._hint)
        return [found[part] or folders[0] / f"{names[part]}.gz" for part in parts]


class FashionMnist(Mnist):
    """Fashion-MNIST, Zalando Research's pictures of clothes: a harder drop-in for `Mnist`.

    Datapoints are `{"image": uint8[28, 28, 1], "label": int32}`, with labels from 0 to 9. For
    training, use for example `BatchData(FashionMnist("train"), 128)`.

    Args:
        split: "train" (60,000 images) or "test" (10,000).
        shuffle: Whether to shuffle anew for each pass. By default, only "train" is shuffled.
        dir: A folder with the IDX files, gzipped or not. The cache and the system's data folders,
            where Debian's `dataset-fashion-mnist` puts them, are searched next. Files that are in
            none of them are downloaded to `dir`, or to the cache if it is None.
    """

    _name = "fashion-mnist"
    _url = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
    _hint = "On Debian and Ubuntu, `apt install dataset-fashion-mnist` is enough."
    _checksums: ClassVar[Mapping[str, str]] = {
        "train-images": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    }


def _read_idx(path: Path, rank: int) -> NDArray[np.uint8]:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if data[:4] != bytes([0, 0, 8, rank]):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(data, ">u4", count=rank, offset=4).tolist()
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (ValueError, EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}). Remove or replace it.") from error
