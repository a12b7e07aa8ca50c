"""The two objects of Pillow that its own pickles break: an image of many frames, and a font from memory."""

from __future__ import annotations

import io
from typing import Any

from nbsafe.base import origins
from nbsafe.base.introspect import instance_dict, short_name
from nbsafe.handles.files import describe, raw_file
from nbsafe.handles.reopening import Reopener, Reopening, reopen_with


def _plan_image(image: Any) -> Reopening | None:
    attributes = instance_dict(image)
    source, raw = attributes.get("_fp"), raw_file(attributes.get("_fp"))
    # A GIF finds out by reading on, which would move its file.
    has_frames = attributes.get("is_animated", short_name(image) == "GifImageFile")
    is_open = not raw.closed if raw else type(source) is io.BytesIO and not source.closed
    if not has_frames or not is_open or origins.is_users_code(type(image)):
        return None

    # The present frame goes along, since it may have been drawn on.
    what = describe(source, "image file")
    return Reopening(what, lambda: (_open_image, (source, image.tell(), image.copy())))


def _open_image(source: Any, frame: int, present: Any) -> Any:
    from PIL import Image

    image = Image.open(source)
    image.seek(frame)
    image.load()
    present.load()
    image.im, image.palette, image.info, image.readonly = present.im, present.palette, present.info, 0
    image._size, image._mode = present.size, present.mode
    return image


def _plan_font(font: Any) -> Reopening | None:
    """Say how to open a font again that was read from a stream.

    Its pickle holds that stream, which by now is at its end or closed.
    """
    held = instance_dict(font)
    if "font_bytes" not in held:
        return None
    options = (held[name] for name in ("size", "index", "encoding", "layout_engine"))
    return reopen_with("", _open_font, held["font_bytes"], *options)


def _open_font(content: bytes, *options: Any) -> Any:
    from PIL import ImageFont

    return ImageFont.truetype(io.BytesIO(content), *options)


REOPENERS: dict[str, Reopener] = {
    "PIL.ImageFile.ImageFile": _plan_image,
    "PIL.ImageFont.FreeTypeFont": _plan_font,
}
