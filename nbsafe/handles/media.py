"""Sound files, and OpenCV's video readers and CLAHE."""

from __future__ import annotations

import os
import sys
from typing import Any

from nbsafe.base.reductions import PER_WORKER, Call
from nbsafe.handles import descriptors, noted_readers
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, writable


def _plan_sound(file: Any) -> Reopening:
    if file.closed:
        return closed(file.name)
    what, source = f"sound file {descriptors.shown(file.name)}", file.name
    if file.mode != "r":
        raise writable(what, 'mode "r"')
    if isinstance(source, (str, bytes, os.PathLike)):
        source = Call(descriptors.locate_named(os.fsdecode(source), what)[0].verified)
    elif isinstance(source, int):
        source = Call(descriptors.locate(source, what).verified)
    # Only a file without a header is told its format.
    names = ("samplerate", "channels", "subtype", "endian", "format") if file.format == "RAW" else ()
    return reopen_with(
        what, _open_sound, type(file), source, {name: getattr(file, name) for name in names}, file.tell()
    )


def _open_sound(cls: Any, source: Any, options: dict[str, Any], position: int) -> Any:
    if hasattr(source, "seek"):
        source.seek(0)
    file = cls(source, **options)
    if position:
        file.seek(position)
    return file


def _plan_video(video: Any) -> Reopening:
    cv2 = sys.modules["cv2"]
    if not video.isOpened():
        return reopen_with("", type(video))
    what, args, options = noted_readers.arguments_of(video, "video")
    if what == "video":
        raise refuse("video from a camera or a stream", "Each frame goes to one reader.", PER_WORKER)
    # These are the settings that a file's reader takes after it was opened.
    settings = [
        (key, video.get(key))
        for key in (cv2.CAP_PROP_CONVERT_RGB, cv2.CAP_PROP_ORIENTATION_AUTO, cv2.CAP_PROP_POS_FRAMES)
    ]
    return reopen_with(what, _open_video, type(video), args, options, settings)


def _open_video(cls: Any, args: tuple[Any, ...], options: dict[str, Any], settings: list[tuple[int, float]]) -> Any:
    video = cls(*args, **options)
    for key, value in settings:
        if video.get(key) != value:
            video.set(key, value)
    return video


def _plan_clahe(clahe: Any) -> Reopening:
    shift = clahe.getBitShift() if hasattr(clahe, "getBitShift") else 0
    return reopen_with("", _make_clahe, clahe.getClipLimit(), clahe.getTilesGridSize(), shift)


def _make_clahe(limit: float, grid: tuple[int, int], shift: int) -> Any:
    import cv2

    clahe = cv2.createCLAHE(limit, grid)
    if shift:
        clahe.setBitShift(shift)
    return clahe


REOPENERS: dict[str, Reopener] = {
    "soundfile.SoundFile": _plan_sound,
    "cv2.VideoCapture": _plan_video,
    "cv2.CLAHE": _plan_clahe,
}
