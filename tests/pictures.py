"""Helpers that decode rendered images for assertions."""

import numpy as np
from PIL import Image, ImageSequence

from ninja_quail.render.theme import DARK, HEAT_LEVELS


def read_frames(path):
    """Yield a GIF's RGB frames, and then their durations in milliseconds."""
    with Image.open(path) as gif:
        timed_frames = [
            (np.array(frame.convert("RGB"), int), frame.info["duration"])
            for frame in ImageSequence.Iterator(gif)
        ]
    return zip(*timed_frames, strict=True)


def read_pixels(source):
    """Return the RGB values of an image file, (height, width, 3)."""
    with Image.open(source) as image:
        return np.array(image.convert("RGB"), int)


def find_heat_pixels(image, theme=DARK):
    """Return the mask of pixels whose colour is in the upper two thirds of the heat map."""
    colours = theme.heat_colours[HEAT_LEVELS // 3 :]
    return (image[..., None, :3] == colours).all(axis=-1).any(axis=-1)
