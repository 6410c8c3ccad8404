"""ArrayRecord files: many small datapoints in one file, with random access.

Each record is one datapoint, encoded as MessagePack, so reading runs no pickled code. Four
MessagePack extension types are used: 1 is an array, stored as `[dtype, shape, bytes]`; 2 is a NumPy
scalar in the same form; 3 is a tuple; 4 is the bytes of an image file, which is read as RGB.
"""

import bisect
import contextlib
import functools
import itertools
import os
import resource
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from flowtrain._util import checks, durable

from ..core import datapoints
from ..core.chunk import Chunk
from ..core.datapoints import Field
from ..core.files import Paths, StrPath, sorted_if_set
from ..core.flow import Stage, node_of
from ..core.keys import Indices
from ..core.node import Context, Node, Records
from ..core.pool import Pools, map_ahead
from ..core.primitives import Table, shuffled
from ..core.values import Path as FieldPath
from ..core.values import as_array, holds_numbers, unwrap
from ..vision.augment import Recipe, with_encoded_images
from ..vision.augmentors.resampling import ShrinkToFit
from ..vision.augmentors.stack import BoxFields, check_channels_last
from ..vision.decoding import EncodedImage, is_image_file, open_image

_ARRAY, _SCALAR, _TUPLE, _IMAGE = 1, 2, 3, 4


def write_array_record(
    ds: Any,
    path: StrPath,
    *,
    max_side: int | None = None,
    quality: int = 90,
    masks: Sequence[Field] = (),
    points: Sequence[Field] = (),
    boxes: BoxFields | None = None,
    unchanged: Sequence[Field] = (),
) -> int:
    """Writes one pass of a dataflow to a new ArrayRecord file, for `DataFromArrayRecord` to read.

    Use it to pack many small files into one, or to do costly preprocessing only once. The file gets
    its name only when it is complete, so an interrupted call never leaves a truncated dataset.

    Shrinking with `max_side` loses detail, which small crops show most, so treat the validation
    images alike.

    Args:
        ds: The dataflow. Its first pass, with seed 0, is written. Fields may be numbers, strings,
            bytes and NumPy arrays, or lists, tuples and dicts of those. A PIL image is stored as
            the array that `BatchData` would make of it.
        path: The file to create. Missing parent folders are created too.
        max_side: Stores each datapoint's image compressed, and at most this many pixels high and
            wide, which makes it quicker to decode. The image is the field "image", or 0 in a list
            or tuple, and is read back as RGB. A file that is small enough is stored as it is, if it
            comes as bytes, as `{"bytes", "path"}` or straight from an image source without
            `skip_damaged`.
        quality: With `max_side`, the JPEG quality of the other images, from 1 to 100.
        masks: With `max_side`, the masks to shrink with the image, as in `AugmentImageComponent`.
        points: Likewise, the fields of points.
        boxes: Likewise, the fields of boxes and their labels, as in `{"boxes": ["labels"]}`.
        unchanged: With `max_side`, fields that do not depend on the image's size. Each field with
            more than a single number or text must be named here or above.

    Returns:
        The number of datapoints written.

    Raises:
        FileExistsError: If `path` exists already.

    Examples:
        >>> from flowtrain.dataflow import write_array_record
        >>> write_array_record([{"text": "good"}, {"text": "bad"}], "reviews.array_record")
        2
    """
    from array_record.python.array_record_module import ArrayRecordWriter

    target, count = Path(path).expanduser(), 0
    if max_side is None and (masks or points or boxes or unchanged or quality != 90):
        raise ValueError("Images are packed only with max_side. Pass it too, as in max_side=256.")
    packer = None
    if max_side is not None:
        packer = ImagePacker(max_side, quality, masks, points, boxes, unchanged)
    if target.exists():
        raise FileExistsError(f"{target} exists already. Remove it, or choose another name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with durable.replacing(target) as partial:
        writer = ArrayRecordWriter(str(partial), "group_size:1")
        with contextlib.closing(writer), contextlib.closing(Pools()) as pools:
            node = with_encoded_images(ds) if packer else node_of(ds)
            rows = node.rows(Context(pools=pools))
            if packer:
                rows = map_ahead(packer, rows, min(16, checks.usable_cores()))
            with contextlib.closing(rows):
                for point in rows:
                    writer.write(_pack(datapoints.map_fields(_storable, point)))
                    count += 1
    return count


class DataFromArrayRecord(Stage):
    """Reads datapoints from ArrayRecord files, such as those that `write_array_record` makes.

    Records are read from disk as they are needed, so the files may be larger than memory. Images
    that were packed with `max_side` arrive decoded, as from `ImageFromFile`.

    Args:
        paths: One file, or several that are read as one dataset.
        shuffle: Whether to shuffle the records, across all files, anew for each pass.
        decode: For files from another writer: a function from a record's bytes to a datapoint.

    Examples:
        >>> from flowtrain.dataflow import DataFromArrayRecord, write_array_record
        >>> write_array_record([{"ids": [4, 2]}, {"ids": [7]}], "tokens.array_record")
        2
        >>> list(DataFromArrayRecord("tokens.array_record"))
        [{'ids': [4, 2]}, {'ids': [7]}]
    """

    def __init__(
        self,
        paths: Paths,
        shuffle: bool = False,
        *,
        decode: Callable[[bytes], Any] | None = None,
    ) -> None:
        listed = [paths] if isinstance(paths, str | os.PathLike) else sorted_if_set(paths)
        names = [str(Path(path).expanduser().resolve(strict=True)) for path in listed]
        source = _Shards(names)

        def table(decoded: bool) -> Node:
            def load(indices: Indices) -> list[Any]:
                numbers = indices.tolist()
                if decode is not None:
                    return [decode(source[number]) for number in numbers]
                return [
                    _open_packed_image(_unpack_or_explain(source[number]), number, decoded)
                    for number in numbers
                ]

            return shuffled(Table(len(source), load, Records(source)), shuffle)

        super().__init__(table(decoded=True))
        self._encoded = table(decoded=False)


class _Shards:
    """The records of several files, of which only some are open: a process may open few."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._starts = names, [0, *itertools.accumulate(map(_count_records, names))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> bytes:
        shard = bisect.bisect_right(self._starts, number) - 1
        record: bytes = self._reader(self._names[shard]).read([number - self._starts[shard]])[0]
        return record

    @functools.cached_property
    def _reader(self) -> Callable[[str], Any]:
        """A reader that drops out of the cache closes its file once no thread uses it."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return functools.lru_cache(limit // 4 if limit > 0 else None)(_open_records)

    def __getstate__(self) -> dict[str, Any]:
        return {"_names": self._names, "_starts": self._starts}


class _ImageFile(bytes):
    """The content of an image file that was packed, as opposed to a user's field of bytes."""


def _storable(path: FieldPath, value: Any) -> Any:
    """Converts the PIL images and masked arrays in a field, as batching would."""
    if isinstance(value, list) and not set(map(type, value)) <= {int, float, str}:
        return [datapoints.map_fields(_storable, item, path=path) for item in value]
    return unwrap(path, value)


def _pack(value: Any) -> Any:
    return msgpack.packb(value, default=_extension, strict_types=True)


def _extension(value: Any) -> Any:
    if isinstance(value, EncodedImage):
        return msgpack.ExtType(_IMAGE, value.data)
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, Mapping):
        return dict(value)
    array = np.asarray(value)
    array = array.astype(object) if array.dtype.kind == "T" else array  # its bytes are pointers
    if array.dtype.kind == "O" and (array.ndim or isinstance(value, np.ndarray)):
        content: Any = array.ravel().tolist()
    elif array.dtype.kind not in "OV":
        content = array.tobytes()
    else:
        raise TypeError(
            f"Cannot store a {type(value).__name__} ({array.dtype}) in a record. Convert it to a "
            "number, string, bytes or an array of a standard NumPy type."
        )
    code = _SCALAR if isinstance(value, np.generic) else _ARRAY
    return msgpack.ExtType(code, _pack([array.dtype.str, list(array.shape), content]))


def _unpack(record: bytes) -> Any:
    return msgpack.unpackb(record, ext_hook=_from_extension, strict_map_key=False)


def _from_extension(code: int, data: bytes) -> Any:
    if code == _IMAGE:
        return _ImageFile(data)
    if code == _TUPLE:
        return tuple(_unpack(data))
    dtype, shape, content = _unpack(data)
    flat = np.array(content, object) if dtype == "|O" else np.frombuffer(content, dtype).copy()
    return flat[0] if code == _SCALAR else flat.reshape(shape)


def _open_packed_image(point: Any, number: int, decoded: bool) -> Any:
    """Opens the image of a record that was packed with `max_side`. Others stay as they are."""
    key: Field
    if isinstance(point, dict):
        key, image = "image", point.get("image")
    else:
        key, image = 0, point[0] if isinstance(point, list | tuple) and point else None
    if not isinstance(image, _ImageFile):
        return point
    image = EncodedImage(image, f"in record {number}")
    return datapoints.with_fields(point, {key: image.decode() if decoded else image})


def _open_records(name: str) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(name, "readahead_buffer_size:0", file_reader_buffer_size=32768)
    if not reader.ok():
        try:
            reader.close()  # only this tells why
        except RuntimeError as error:
            raise ValueError(f"{name} is not a whole ArrayRecord file: {error}") from error
    return reader


def _count_records(name: str) -> int:
    return int(_open_records(name).num_records())


def _unpack_or_explain(record: bytes) -> Any:
    try:
        return _unpack(record)
    except ValueError as error:
        raise ValueError(
            "This record was not written by write_array_record. "
            "Pass decode=, a function from a record's bytes to a datapoint."
        ) from error


class ImagePacker:
    """Makes a datapoint's image an `EncodedImage` of bounded size. See `write_array_record`."""

    def __init__(
        self,
        max_side: int,
        quality: int,
        masks: Sequence[Field],
        points: Sequence[Field],
        boxes: BoxFields | None,
        unchanged: Sequence[Field],
    ) -> None:
        self.max_side = checks.whole_number("max_side", max_side)
        self.quality = checks.whole_number("quality", quality)
        if quality > 100:
            raise ValueError(f"quality must be from 1 to 100, but it is {quality}.")
        self.recipe = Recipe([ShrinkToFit(self.max_side)], None, masks, points, boxes)
        self.unchanged = datapoints.listed(unchanged)

    def __call__(self, point: Any) -> Any:
        key, *annotations = self.recipe.fields(point)
        image = open_image(key, datapoints.get_field(point, key))
        self._check_named(point, {key, *annotations, *self.unchanged})
        is_file = isinstance(image, EncodedImage)
        image = image if is_file else _checked_pixels(key, image)
        # This decodes even a file that is kept as it is, so damage shows now and not in training.
        one = Chunk(np.zeros(1, np.int64), [datapoints.with_fields(point, {key: image})])
        (shrunk,) = self.recipe.on_examples(one, np.zeros(1, np.uint64)).rows()
        if not is_file or max(image.shape) > self.max_side:
            image = self._compressed(np.ascontiguousarray(np.atleast_3d(shrunk[key])))
        return datapoints.with_fields(shrunk, {key: image})

    def _check_named(self, point: Any, named: set[Field]) -> None:
        """Refuses a field that might be tied to the image's pixels, unless it is in `named`."""
        for key, value in point.items() if isinstance(point, Mapping) else enumerate(point):
            single = np.isscalar(value) or getattr(value, "ndim", None) == 0
            if key not in named and (is_image_file(value) or (holds_numbers(value) and not single)):
                raise ValueError(
                    f"Shrinking the images could misalign field {key!r}. Name it in masks, points "
                    f"or boxes to have it scaled too, or pass unchanged=[{key!r}]."
                )

    def _compressed(self, pixels: Any) -> EncodedImage:
        encode = checks.optional_import("simplejpeg", "images").encode_jpeg
        colours, subsampling = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        return EncodedImage(encode(pixels, self.quality, colours, subsampling), "being packed")


def _checked_pixels(key: Field, image: Any) -> Any:
    pixels = as_array((key,), image, picture=True)
    check_channels_last("write_array_record", pixels.shape)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"To be stored as a JPEG, field {key!r} must be one uint8 image, RGB or grey, but it "
            f"is {pixels.dtype} of shape {pixels.shape}. Pack the images before they are "
            "normalised or batched, or leave out max_side to store arrays as they are."
        )
    return pixels
