"""Decodes an image file into what a person would see. The router checks files with it, and rank 0 reads them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import cast

from PIL import ExifTags, Image, ImageCms, ImageMath, UnidentifiedImageError

from shardline_core.errors import first_line, shorten

MAX_PIXELS = 1 << 26  # a phone's 50-megapixel photo fits

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_ADVICE = "Send a JPEG, PNG, WebP, GIF, AVIF, BMP or TIFF file"
_SIGNATURES = (
    (rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|....ftypavi[fs]|II\*\0|MM\0\*", "is damaged: its header cannot be read"),
    (rb"....ftyp(he[iv][cxms]|m[is]f1)", f"is a HEIC file. {_ADVICE}"),
    (rb"%PDF", f"is a PDF file. {_ADVICE}"),
    (rb"(\xef\xbb\xbf)?\s*<", f"is SVG or HTML. {_ADVICE}"),
    (rb"\Z", "is empty"),
    (rb"", f"is in no known format. {_ADVICE}"),
)
# By EXIF orientation. Pillow's own exif_transpose also rewrites the metadata, which fails on some cameras' files.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class ImageError(ValueError):
    """Says why a file cannot be used, as a clause that follows "The image"."""


def count_pixels(data: bytes) -> int:
    """Reads only a file's header. Like the functions below, it raises ImageError if there are too many."""
    with _opened(data) as image:
        return image.width * image.height


def check_image(data: bytes) -> tuple[int, int]:
    """Reads a whole file to find any damage, and returns the width and height that `decode_image` will give."""
    with _opened(data) as image:
        image.verify()  # decoding a PNG skips its checksums
    with _opened(data) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is still read to its end, into a 64th of the pixels
        _load(image)
        _as_rgb(image.crop((0, 0, 1, 1)))
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def decode_image(data: bytes) -> Image.Image:
    """Returns a file's first frame as `as_seen` does."""
    with _opened(data) as image:
        _load(image)
        return as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """Returns a copy that is upright, in 8-bit sRGB, on white where it was transparent, and without metadata."""
    image.load()  # a TIFF turns itself as it loads
    turn, seen = _TURNS.get(_orientation(image)), _as_rgb(image)
    seen.info = {}
    return seen if turn is None else seen.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Opens a file that is within the limits, and turns any failure in the block into an ImageError."""
    Image.init()
    try:
        with Image.open(BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(f"has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS} in all")
            yield image
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"has more than {MAX_PIXELS} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise ImageError(next(what for sign, what in _SIGNATURES if re.match(sign, data[:256], re.DOTALL))) from None
    except Exception as error:  # Pillow's readers raise a dozen kinds
        raise ImageError(f"is damaged: {shorten(first_line(error)).rstrip('.')}") from None


def _load(image: Image.Image) -> None:
    if image.info.get("default_image"):  # an animated PNG's stand-in, which a browser does not show
        image.seek(1)
    image.load()


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose metadata is broken as it is stored
        return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _as_8_bits(image)
    if not image.has_transparency_data:
        return _in_srgb(image.convert("CMYK" if image.mode == "CMYK" else "RGB"), profile)
    layer, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(_in_srgb(layer.convert("RGB"), profile), mask=layer)
    return white


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Scales a deep grey image, which `convert` would clip to white. 32-bit ones have no fixed range."""
    levels = image.convert("F" if image.mode == "F" else "I")
    low, high = (0, 0xFFFF) if image.mode.startswith("I;16") else cast(tuple[float, float], levels.getextrema())
    scale = 255 / (high - low or 1)
    grey = levels.point(lambda level: level * scale + (0.5 - low * scale)).convert("L")
    if (clear := image.info.get("transparency")) is not None:
        grey.info = {}
        grey.putalpha(ImageMath.lambda_eval(lambda names: (names["a"] != clear) * 255, a=levels).convert("L"))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Applies the colour profile of an RGB or CMYK image. Like a viewer, it ignores one that is broken."""
    with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
        if profile and "sRGB" not in ImageCms.getProfileDescription(own := ImageCms.ImageCmsProfile(BytesIO(profile))):
            image = ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
