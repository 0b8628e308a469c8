"""A file is read as a person would see it, or refused with the reason."""

import random
import struct
import zlib

import pytest
from PIL import Image, ImageChops, ImageCms, ImageStat

from photos import drawing, saved
from shardline_core.images import MAX_PIXELS, ImageError, check_image, count_pixels, decode_image

PICTURE = drawing()
GREY = PICTURE.convert("L")
# By EXIF orientation, how a camera that writes it has stored the picture.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
STORED |= {7: "TRANSVERSE", 8: "ROTATE_270"}


def assert_looks_like(data, expected, within=0):
    seen = decode_image(data)
    assert (seen.mode, seen.size, seen.info) == ("RGB", expected.size, {})
    assert check_image(data) == expected.size
    assert max(ImageStat.Stat(ImageChops.difference(seen, expected.convert("RGB"))).mean) <= within


def png_header(width, height):
    """A PNG that claims that size, and has no pixels."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def cut_out():
    """The picture with its white made transparent, over black as editors leave it."""
    image = PICTURE.convert("RGBA")
    image.putdata(
        [(0, 0, 0, 0) if pixel == (255,) * 4 else pixel for pixel in struct.iter_unpack("4B", image.tobytes())]
    )
    return image


def deep(mode):
    levels = GREY.convert("I").point(lambda level: level * 257)
    return levels if mode == "I" else levels.convert(mode)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    stored = PICTURE.transpose(Image.Transpose[STORED[orientation]])
    assert_looks_like(saved(stored, kind, exif=exif), PICTURE, within=5)


@pytest.mark.parametrize(
    ("image", "kind", "options", "within"),
    [
        (PICTURE.convert("CMYK"), "JPEG", {}, 4),
        (PICTURE.convert("CMYK"), "TIFF", {}, 0),
        (PICTURE, "JPEG", {"progressive": True}, 5),
        (PICTURE, "JPEG", {"exif": b"Exif\0\0broken"}, 5),
        (PICTURE, "JPEG", {"icc_profile": b"broken"}, 5),
        (PICTURE, "PNG", {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}, 0),
        (PICTURE, "BMP", {}, 0),
        (PICTURE.quantize(), "PNG", {}, 0),
        (cut_out(), "PNG", {}, 0),
        (cut_out(), "WEBP", {"lossless": True}, 0),
        (cut_out(), "GIF", {}, 0),
        (cut_out().quantize(), "PNG", {}, 0),
        (cut_out().convert("RGB"), "PNG", {"transparency": (0, 0, 0)}, 0),
        *(
            (PICTURE, kind, {"save_all": True, "append_images": [drawing(colour="black")]}, within)
            for kind, within in (("GIF", 0), ("PNG", 0), ("WEBP", 5), ("MPO", 5))
        ),
        (
            drawing(colour="black"),
            "PNG",
            {"save_all": True, "default_image": True, "append_images": [PICTURE, GREY]},
            0,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_file_looks_like_its_picture(image, kind, options, within):
    assert_looks_like(saved(image, kind, **options), PICTURE, within)


def test_deep_grey_is_scaled_and_not_clipped():
    assert_looks_like(saved(deep("I;16")), GREY)
    assert_looks_like(saved(deep("I;16B"), "TIFF"), GREY)
    stretched = GREY.point(lambda level: round(max(level - 29, 0) * 255 / 226))  # blue is its darkest, at 29
    for mode in "IF":
        assert_looks_like(saved(deep(mode), "TIFF"), stretched)
    assert_looks_like(
        saved(deep("I;16"), transparency=29 * 257), GREY.point(lambda level: level if level > 29 else 255)
    )


def test_half_transparent_grey_is_blended_with_white():
    assert_looks_like(saved(Image.new("LA", (3, 2), (0, 128))), Image.new("L", (3, 2), 127))


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_looks_like(saved(Image.merge("RGB", PICTURE.split()[::-1]), icc_profile=swapped), PICTURE, within=1)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"hello", "is in no known format. Send a JPEG"),
        (saved(PICTURE, "EPS"), "is in no known format"),
        (b"%PDF-1.7\n", "is a PDF"),
        (b'<?xml version="1.0"?><svg/>', "is SVG or HTML"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC file"),
        *((saved(PICTURE, kind)[:size], "is damaged") for kind in ("PNG", "JPEG", "WEBP", "GIF") for size in (14, -99)),
        (png_header(8193, 8192), f"has 8193 x 8192 pixels; the limit is {MAX_PIXELS}"),
        (png_header(1 << 20, 1 << 20), f"has more than {MAX_PIXELS} pixels"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unusable_file_is_refused_with_the_reason(data, reason):
    with pytest.raises(ImageError, match=reason):
        check_image(data)


def test_pixels_are_counted_from_the_header_alone():
    assert count_pixels(png_header(8192, 8192)) == MAX_PIXELS


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
@pytest.mark.filterwarnings("ignore")
def test_whatever_passes_the_routers_check_decodes_on_a_rank(kind):
    file, chance, refused = saved(drawing((24, 16)), kind), random.Random(0), 0
    for _ in range(100):
        (damaged := bytearray(file))[chance.randrange(min(len(file), 700))] ^= 1 << chance.randrange(8)
        try:
            size = check_image(bytes(damaged))
        except ImageError:
            refused += 1
        else:
            assert decode_image(bytes(damaged)).size == size
    assert refused
