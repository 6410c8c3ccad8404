"""Turning an image file's bytes into upright 8-bit RGB, or a mask file's into ids."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flowtrain._util.checks import optional_import

from ..core.values import Field, rgb_array
from . import exif

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF tags
_PNG_BITS = 24  # the byte of a PNG file that holds its bit depth
# libjpeg treats these as warnings and fills the rest of the image with grey. Here they are errors.
_LOST_DATA = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")


class ImageError(ValueError):
    """A file that is damaged, too large or no image at all."""


class EncodedImage:
    """An image file whose header has been parsed, but whose pixels are not yet decoded.

    Knowing the size first lets a crop be chosen before decoding, and an oversized file be refused.
    `shape` is the (height, width) after the EXIF orientation is applied.
    """

    def __init__(self, data: bytes, name: str, max_pixels: int = MAX_PIXELS) -> None:
        self.data, self._name, self._max_pixels = data, name, max_pixels
        self._jpeg = optional_import("simplejpeg", "images")
        with self._errors_named():
            self._plain_jpeg, self._size, orientation = self._jpeg_header() or self._any_header()
            if self._size[0] * self._size[1] > max_pixels:
                raise ValueError(
                    f"it has {self._size[1]} x {self._size[0]} pixels, over the limit of "
                    f"{max_pixels:,}; shrink it or raise max_pixels"
                )
        self._orientation = orientation if orientation in range(1, 9) else 1
        self.shape: tuple[int, int] = self._size[::-1] if self._orientation > 4 else self._size

    @classmethod
    def in_field(cls, key: Field, value: Any) -> Self:
        """Opens a value for which `is_image_file` holds."""
        cell = value if isinstance(value, Mapping) else {"bytes": value, "path": None}
        path = os.fspath(cell["path"]) if isinstance(cell["path"], str | os.PathLike) else ""
        name = f"{path} in field {key!r}".lstrip()
        if isinstance(cell["bytes"], bytes | bytearray | np.ndarray):  # as batching may leave it
            return cls(bytes(cell["bytes"]), name)
        if not os.path.isfile(path):
            raise ImageError(
                f"Cannot read the image {name}: it has no bytes, and its path is no file. Make the "
                "path absolute, or drop the datapoint, in a MapData."
            )
        return cls(Path(path).read_bytes(), name)

    @cached_property
    def _image(self) -> Any:
        file, found = exif.split_exif(self.data)
        image = optional_import("PIL.Image", "images").open(io.BytesIO(file), formats=_FORMATS)
        if found:
            image.info["exif"] = found
        return image

    def _jpeg_header(self) -> tuple[bool, Any, int] | None:
        """Like `_any_header` but quicker, for a JPEG without EXIF data. None for other files."""
        if self.data.startswith(b"\xff\xd8") and not any(exif.metadata_segments(self.data)):
            with contextlib.suppress(ValueError):
                height, width, colours, _ = self._jpeg.decode_jpeg_header(self.data)
                return colours in ("YCbCr", "Gray", "RGB"), (height, width), 1
        return None

    def _any_header(self) -> tuple[bool, Any, int]:
        """Returns whether libjpeg can decode it, its (height, width) and its EXIF orientation."""
        image = self._image
        plain = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
        # Reading a PNG's EXIF data may decode its pixels, so skip that for an oversized image.
        fits = image.width * image.height <= self._max_pixels
        may_turn = fits and image.format != "TIFF"  # Pillow turns a TIFF upright by itself
        return plain, image.size[::-1], _orientation_of(image) if may_turn else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self._name, self._max_pixels)

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            unknown = isinstance(error, optional_import("PIL", "images").UnidentifiedImageError)
            reason = f"it is not one of {', '.join(_FORMATS)}" if unknown else error
            raise ImageError(f"Cannot read the image {self._name}: {reason}.") from error

    def decode(self, shrink: int = 1) -> NDArray[np.uint8]:
        """Returns the upright RGB pixels.

        `shrink` (1, 2, 4 or 8) divides the height and width of an RGB or grey JPEG, which makes
        decoding quicker. Other files are decoded at full size, so check the shape of the result.
        """
        with self._errors_named():
            pixels = self._with_libjpeg(shrink) if self._plain_jpeg else None
            return _upright(self._with_pillow() if pixels is None else pixels, self._orientation)

    def _with_libjpeg(self, shrink: int) -> Any:
        height, width = (-(-side // shrink) for side in self._size)
        smaller = {"min_width": width, "min_height": height} if shrink > 1 else {}
        try:
            return self._jpeg.decode_jpeg(self.data, **smaller)
        except ValueError as error:
            if any(sign in str(error).lower() for sign in _LOST_DATA):
                raise
            return None  # an oddity that Pillow may accept, such as padding between segments

    def _with_pillow(self) -> Any:
        image = self._image
        tags = image.tag_v2 if image.format == "TIFF" else {}
        bits = tags.get(_BITS, (16,))[0]
        if image.mode == "F" or bits > 16 or tags.get(_SAMPLE_FORMAT, (1,))[0] != 1:
            if image.mode == "F" and _is_8_bit(np.asarray(image)):
                return rgb_array(image.convert("L"))
            raise ValueError(
                "its pixels are floats, signed or 32-bit integers, so the file does not say which "
                "values are black and white. Save it with 8 or 16 unsigned bits, or load and "
                "scale it in a MapData"
            )
        if not image.mode.startswith("I"):
            return rgb_array(image)
        grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)  # Pillow would clip it at 255
        grey = 255 - grey if tags.get(_PHOTOMETRIC) == 0 else grey  # "white is zero"
        return np.repeat(grey[..., None], 3, axis=2)


class EncodedMask(EncodedImage):
    """A file of class or instance ids, one for each pixel of an image."""

    def ids(self, image: Any, drawn_on: str | None) -> NDArray[np.int32]:
        """Returns the (H, W) ids, in line with the upright `image`.

        `drawn_on` is "upright" or "stored": which view of a turned image the mask shows, if it has
        no EXIF orientation of its own. An `image` that is no `EncodedImage` counts as upright.
        """
        self._check_holds_ids()
        with self._errors_named():
            ids = self._stored_ids()
        own = self._orientation
        if not isinstance(image, EncodedImage):
            return _upright(ids, own)
        turns = set()
        if drawn_on != "stored":
            turns.add(own)
        if drawn_on != "upright":
            turns.add(image._orientation if own == 1 else own)
        views = [_upright(ids, turn) for turn in turns]
        fitting = [view for view in views if view.shape == image.shape]
        if not fitting:
            raise ValueError(
                f"The mask {self._name} is {views[0].shape}, but its image {image._name} is "
                f"{image.shape}. Check that the paths and the masks are in the same order."
            )
        if len(fitting) > 1:
            raise ValueError(
                f"The image {image._name} is turned or mirrored by its EXIF tag, and its mask "
                f"{self._name} has none. Tell ImageFromFile how the masks were drawn: "
                "masks_drawn_on='upright' for the photo as viewers show it, or 'stored' for its "
                "pixels as they are stored."
            )
        return fitting[0]

    def _check_holds_ids(self) -> None:
        image = self._image
        compression = image.info.get("compression") if image.format == "TIFF" else ""
        if image.format not in ("PNG", "TIFF", "GIF", "BMP") or "jpeg" in compression:
            problem = f"it is a {image.format} file, whose values need not be those that were saved"
        elif image.mode not in ("1", "L", "P") and not image.mode.startswith("I"):
            problem = f"its pixels are {image.mode}, not one whole number each"
        else:
            return
        raise ValueError(
            f"Cannot read the mask {self._name} as ids: {problem}. Save the ids as a grey or "
            "palette PNG, or load the file and look up its colours in a MapData."
        )

    def _stored_ids(self) -> Any:
        image = self._image
        ids = np.asarray(image).astype(np.int32)
        if image.mode != "L" or image.format not in ("PNG", "TIFF"):
            return ids
        # Undo what Pillow does for display: it stretches 2 or 4 bits to 8, and may invert a TIFF.
        tags = image.tag_v2 if image.format == "TIFF" else {_BITS: (self.data[_PNG_BITS],)}
        ids = 255 - ids if tags.get(_PHOTOMETRIC) == 0 else ids
        return ids // (255 // (2 ** tags[_BITS][0] - 1))


def _is_8_bit(floats: Any) -> bool:
    """True for floats that were clearly made from 8 bits: whole, up to 255, and not all 0 or 1."""
    return bool(np.isin(floats, np.arange(256)).all() and floats.max() > 1)


def is_image_file(value: Any) -> bool:
    """Whether a field holds a file's bytes, or the `{"bytes", "path"}` of Hugging Face."""
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes | bytearray)


def open_image(key: Field, value: Any) -> Any:
    """An `EncodedImage` if the value is a file, and otherwise the value."""
    return EncodedImage.in_field(key, value) if is_image_file(value) else value


def open_mask(key: Field, value: Any, image: Any) -> Any:
    """The ids if the value is a file, and otherwise the value. `image` is from `open_image`."""
    return EncodedMask.in_field(key, value).ids(image, None) if is_image_file(value) else value


def _orientation_of(image: Any) -> int:
    """From the EXIF data, or else from the XMP data."""
    if image.format == "PNG" and "exif" not in image.info:
        image.load()  # it may follow the pixels
    found, as_hex = image.info.pop("exif", b""), image.info.pop("Raw profile type exif", "")
    with contextlib.suppress(ValueError):  # ImageMagick's form, whose first lines are a title
        found = found or bytes.fromhex("".join(as_hex.split("\n")[3:]))
    own = exif.orientation_in(found) if isinstance(found, bytes) else None
    return own or int(image.getexif().get(exif.ORIENTATION, 1))


def _upright(pixels: Any, orientation: int) -> NDArray[Any]:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
