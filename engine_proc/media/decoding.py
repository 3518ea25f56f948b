"""Decodes an image into the picture that a person would see."""

import io
from contextlib import suppress

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from engine_proc.protocol import RequestError

MAX_PIXELS = 52_000_000
_LONGEST_SIDE = 4096  # more than any supported model looks at
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def decode_image(data: bytes) -> Image.Image:
    """Returns the image upright, in sRGB, on a white background. Raises `RequestError`."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:  # known from the header alone
                raise Image.DecompressionBombError
            file.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            return _as_shown(ImageOps.exif_transpose(file))
    except Image.DecompressionBombError:
        problem = f"has more than {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        problem = f"is not in one of the formats {', '.join(_FORMATS)}"
    except (OSError, ValueError, SyntaxError) as error:
        problem = f"cannot be decoded: {error}"
    raise RequestError(f"An image {problem}.", param="messages")


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = image.point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")
