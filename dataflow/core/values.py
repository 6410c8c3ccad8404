"""From the values that people put in a field to NumPy arrays, with no number lost on the way.

`np.asarray` alone would drop a mask or a palette, and would turn numbers among text into text.
"""

import dataclasses
import numbers
from collections.abc import Collection, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from flowtrain._util.checks import optional_import

from .frames import is_arrow, is_frame
from .warn import warn_once

Field = str | int
Path = tuple[Field, ...]
NUMBERS = (numbers.Number, np.bool_)
_PLAIN = frozenset(
    [np.ndarray, np.memmap, int, float, bool, str, bytes, NoneType, *np.sctypeDict.values()]
)

# An array of these modes holds the true colours or brightness, at the image's own depth.
_AS_THEY_ARE = ("RGB", "L", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
# These are right as arrays too, if the field is a mask or a layer and not the picture.
_OF_MASKS = ("P", "1", "LA", "RGBA")
_IS_PICTURE: dict[Field, bool] = {"image": True, "mask": False}  # by the field's name
# Pillow cannot convert these straight to RGB, or warns about their transparency.
_BY_WAY_OF = {"P": "RGBA", "PA": "RGBA", "RGBa": "RGBA", "La": "LA"}


def field_name(path: Path) -> str:
    return f"field {'/'.join(map(str, path))!r}" if path else "the datapoints"


def as_array(path: Path, value: Any, picture: bool | None = None) -> Any:
    """Converts a field's value by position. What is not a block of numbers stays as objects.

    `picture` says whether a PIL image is a picture or a mask. By default, the field's name decides.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, list | tuple):
        return stacked(path, value, picture)
    if is_arrow(value) and not is_frame(value):
        return _from_arrow(path, value)
    plain = unwrap(path, value, picture)
    try:
        array = np.asarray(plain)
    except (TypeError, RuntimeError) as error:
        error.add_note(
            f"NumPy cannot read the {type(value).__name__} in {field_name(path)}. Convert it "
            "first, as tensor.detach().cpu().float().numpy() does for PyTorch."
        )
        raise
    if array.dtype.kind == "f" and getattr(getattr(value, "dtype", None), "kind", "f") in "iu":
        _warn_of_gaps(path, value.dtype)
    return array


def _warn_of_gaps(path: Path, dtype: Any) -> None:
    warn_once(
        f"Values are missing in {field_name(path)}, so its {dtype} integers become floats, with "
        "NaN in the gaps. To keep integers, fill in or drop the missing values first."
    )


def _from_arrow(path: Path, value: Any) -> Any:
    """NumPy alone would fill a category's gaps with other categories, and flatten tensors."""
    arrow = optional_import("pyarrow", "tables")
    column = arrow.chunked_array(value).combine_chunks()
    if isinstance(column, arrow.DictionaryArray):
        column = arrow.array(column.to_pylist(), column.type.value_type)
    if isinstance(column, arrow.FixedShapeTensorArray) and not column.null_count:
        return column.to_numpy_ndarray()
    if isinstance(column, arrow.FixedSizeListArray) and not column.null_count:
        items = _from_arrow(path, column.flatten())
        return items.reshape(len(column), column.type.list_size, *items.shape[1:])
    if column.null_count and arrow.types.is_integer(column.type):
        _warn_of_gaps(path, column.type)
    return column.to_numpy(zero_copy_only=False)


def unwrap(path: Path, value: Any, picture: bool | None = None) -> Any:
    """Converts a PIL image or a masked array, which NumPy would misread. Returns others as is."""
    if is_image(value):
        named = True if path in ((), (0,)) else _IS_PICTURE.get(path[-1])
        return _image_array(value, field_name(path), named if picture is None else picture)
    if isinstance(value, np.ma.MaskedArray):
        if np.ma.flatten_mask(value.mask).any() if value.dtype.names else value.mask.any():
            raise ValueError(
                f"There are masked values in {field_name(path)}, and a batch has no mask, so the "
                "model would read the numbers under it. Use array.filled(value), and if the "
                "model needs the mask, put np.ma.getmaskarray(array) in another field."
            )
        return value.data
    return value


def stacked(path: Path, values: Sequence[Any], picture: bool | None = None) -> Any:
    """Stacks one field's values along a new first axis."""
    kinds = set(map(type, values))
    if not (kinds <= _PLAIN or _all_plain(values)):
        values = [x if type(x) in _PLAIN else _converted(path, x, picture) for x in values]
    try:
        array = np.array(values)
    except ValueError:
        _explain_shapes(path, values)
        raise
    if array.dtype.kind in "US" and kinds != {str}:
        objects = np.array(values, dtype=object)
        # NumPy would write NaN as "nan", and cut the zeros off the end of bytes.
        is_str = (isinstance(x, str) or np.asarray(x).dtype.kind == "U" for x in objects.flat)
        return array if all(is_str) else objects
    if array.dtype.kind == "f" and kinds == {int}:  # NumPy's way to hold both 2**63 and -1
        return np.array(values, dtype=object)
    return array


def _converted(path: Path, value: Any, picture: bool | None) -> Any:
    array = as_array(path, value, picture)
    return array[()] if array.dtype == object and not array.ndim else array


def _all_plain(values: Sequence[Any]) -> bool:
    """Whether `np.array` reads `values` rightly, at every depth."""
    kinds = set(map(type, values))
    if kinds != {list}:
        return kinds <= _PLAIN
    # NumPy refuses a list that mixes scalars and arrays, so one that begins with a number is safe.
    return all(not inner or type(inner[0]) in (int, float) or _all_plain(inner) for inner in values)


def _explain_shapes(path: Path, values: Sequence[Any]) -> None:
    if any(value is None for value in values):
        raise ValueError(
            f"Cannot batch {field_name(path)}: it is an array in one datapoint and None in "
            "another. Fill in the missing value, or drop that datapoint, with MapData."
        ) from None
    shapes = list(dict.fromkeys(as_array(path, value).shape for value in values))
    if len(shapes) == 2 and max(shapes) == (*min(shapes), 3) and len(min(shapes)) == 2:
        raise ValueError(
            f"Cannot batch {field_name(path)}: it has the shapes {min(shapes)} and {max(shapes)}. "
            "If these are grey and colour images, call image.convert('RGB') in a MapData."
        ) from None
    if len(shapes) > 1:
        raise ValueError(
            f"Cannot batch {field_name(path)}: it has shape {shapes[0]} in one datapoint and "
            f"{shapes[1]} in another. Resize or pad it first, use BucketByLength or "
            "PaddedBatchData, or give BatchData a collate function."
        ) from None


def as_numbers(array: Any) -> Any:
    """Gives a numeric dtype to an object array whose items are all numbers. Others stay."""
    if array.dtype != object:
        return array
    items = array.ravel().tolist()
    if not items or not all(issubclass(kind, NUMBERS) for kind in set(map(type, items))):
        return array
    numeric = np.array(items).reshape(array.shape)
    whole = all(isinstance(item, numbers.Integral) for item in items)
    return array if whole and numeric.dtype.kind == "f" else numeric


def is_text(objects: Any) -> bool:
    """Whether an object array holds only strings and bytes."""
    return set(map(type, objects.ravel().tolist())) <= {str, bytes}


def holds_numbers(value: Any, depth: int = 4) -> bool:
    """Whether there is a number in `value`. NaN does not count, as pandas marks lost text so."""
    if isinstance(value, NUMBERS):
        return bool(value == value)
    if isinstance(value, str | bytes | type) or not depth:
        return False
    if isinstance(value, np.ndarray) and value.dtype == object:
        inside: Any = value.flat
    elif hasattr(value, "dtype") or is_image(value):
        return getattr(getattr(value, "dtype", None), "kind", "f") in "biufcV"
    elif isinstance(value, Collection):
        inside = value.values() if isinstance(value, Mapping) else value
    elif dataclasses.is_dataclass(value):
        inside = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        inside = [x for name, x in getattr(value, "__dict__", {}).items() if name[0] != "_"]
    return any(holds_numbers(item, depth - 1) for item in inside)


def require_ordered(name: str, values: Any) -> Any:
    """Returns `values`, unless they are a set or a dict, which cannot be read by position."""
    if isinstance(values, set | frozenset | Mapping):
        raise TypeError(
            f"{name} are read by position, so they cannot be a {type(values).__name__}. "
            "Pass a list in the order that you mean."
        )
    return values


def is_image(value: Any) -> bool:
    """Whether `value` is a PIL image. Pillow is optional, so it is known by its interface."""
    return hasattr(value, "getbands")


def rgb_array(image: Any) -> Any:
    """The uint8 RGB array of an image with 8 bits or fewer in each channel. Alpha is dropped."""
    if image.mode in _BY_WAY_OF:
        image = image.convert(_BY_WAY_OF[image.mode])
    return np.array(image.convert("RGB"))


def _image_array(image: Any, name: str, picture: bool | None) -> Any:
    """The array of a PIL image in a datapoint.

    Args:
        image: The image.
        name: Its field's name, for an error.
        picture: True if the field is the picture, False if it is a mask, and None if unknown.
    """
    if image.mode in _AS_THEY_ARE or (image.mode in _OF_MASKS and not picture):
        if image.mode == "P" and picture is None:
            raise ValueError(
                f"There is a palette image in {name}, which may be a picture or a mask. For its "
                "colours, call image.convert('RGB') in a MapData. For its ids, call np.asarray."
            )
        array = np.asarray(image)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return rgb_array(image)


def checked_fill(fill: Any, dtype: np.dtype[Any], what: str) -> Any:
    """Returns `fill`, unless integers of `dtype` would hold another value, such as 255 for -1."""
    if dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            if (np.asarray(fill).astype(dtype) != fill).any():
                raise ValueError(
                    f"Cannot fill {what} with {fill!r}, which does not fit in {dtype}. Choose "
                    "another value, or convert the field with MapData."
                )
    return fill
