"""From a PIL image in any mode to an array."""

from typing import Any

import numpy as np

from .warn import warn_once

# An array of these modes holds the true colours or brightness, at the image's own depth.
_AS_THEY_ARE = ("RGB", "L", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
# These are right as arrays too, if the field is a mask or a layer and not the picture.
_OF_MASKS = ("P", "1", "LA", "RGBA")
# Pillow cannot convert these straight to RGB, or warns about their transparency.
_BY_WAY_OF = {"P": "RGBA", "PA": "RGBA", "RGBa": "RGBA", "La": "LA"}


def is_image(value: Any) -> bool:
    """Whether `value` is a PIL image. Pillow is optional, so it is known by its interface."""
    return hasattr(value, "getbands")


def rgb(image: Any) -> Any:
    """The uint8 RGB array of an image with 8 bits or fewer in each channel. Alpha is dropped."""
    if image.mode in _BY_WAY_OF:
        image = image.convert(_BY_WAY_OF[image.mode])
    return np.array(image.convert("RGB"))


def pixels(image: Any, name: str, picture: bool | None) -> Any:
    """The array of a PIL image in a datapoint.

    Args:
        image: The image.
        name: Its field's name, for a warning.
        picture: True if the field is the picture, False if it is a mask, and None if unknown.
    """
    if image.mode in _AS_THEY_ARE or (image.mode in _OF_MASKS and not picture):
        if image.mode == "P" and picture is None:
            warn_once(
                f"Palette images in {name} become palette indices, as suits a mask. For their "
                "colours, call image.convert('RGB') in a MapData. For a mask, call np.asarray."
            )
        array = np.asarray(image)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return rgb(image)
