"""Image files that the tests draw themselves, and the parts that carry them in each API."""

import base64
import io

from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(size=(96, 64), colour="red"):
    """A disc at the top left and a blue square at the bottom right, so that any turn or flip changes it."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    draw = ImageDraw.Draw(image)
    draw.ellipse((0.1 * width, 0.1 * height, 0.45 * width, 0.6 * height), colour)
    draw.rectangle((0.6 * width, 0.5 * height, 0.9 * width, 0.9 * height), "blue")
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def _url(file):
    return file if isinstance(file, str) else data_url(file)


def chat_part(file):
    """This and the next two take a file or a URL."""
    return {"type": "image_url", "image_url": {"url": _url(file)}}


def response_part(file):
    return {"type": "input_image", "image_url": _url(file), "detail": "auto"}


def message_part(file):
    if isinstance(file, str):
        return {"type": "image", "source": {"type": "url", "url": file}}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}
