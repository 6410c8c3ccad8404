"""Turning an image file's bytes into upright 8-bit RGB, or a mask file's into ids."""

import contextlib
import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowtrain._util.checks import optional_import

from ..core.values import rgb_array

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_ORIENTATION = 0x0112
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

    @cached_property
    def _image(self) -> Any:
        return optional_import("PIL.Image", "images").open(io.BytesIO(self.data), formats=_FORMATS)

    def _jpeg_header(self) -> tuple[bool, Any, int] | None:
        """Like `_any_header` but quicker, for a JPEG without EXIF data. None for other files."""
        if self.data.startswith(b"\xff\xd8") and not _may_have_metadata(self.data):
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
        return plain, image.size[::-1], image.getexif().get(_ORIENTATION, 1) if may_turn else 1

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

    def ids(self, image: EncodedImage, drawn_on: str | None) -> NDArray[np.int32]:
        """Returns the (H, W) ids, in line with the upright `image`.

        `drawn_on` is "upright" or "stored": which view of a turned image the mask shows, if it has
        no EXIF orientation of its own.
        """
        self._check_holds_ids()
        with self._errors_named():
            ids = self._stored_ids()
        own = self._orientation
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
                f"{self._name} has none. Say how the masks were drawn: masks_drawn_on='upright' "
                "for the photo as viewers show it, or 'stored' for its pixels as they are stored."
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


def _may_have_metadata(jpeg: bytes) -> bool:
    """Whether a JPEG may have EXIF data: False only if no APP1 segment precedes its pixels."""
    at = 2
    while jpeg[at : at + 1] == b"\xff" and jpeg[at + 1 : at + 2] not in (b"\xe1", b"\xff", b""):
        if jpeg[at + 1] == 0xDA:
            return False
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4], "big")
    return True


def _upright(pixels: Any, orientation: int) -> NDArray[Any]:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
