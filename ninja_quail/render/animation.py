"""The `Animation` base class of all views, and fast frame rendering.

A frame is rendered by blitting: the static background is drawn once and cached, and only the
animated artists are drawn over it. Text that changes at every frame is assembled from cached
glyph bitmaps.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image, ImageDraw, ImageFont

from .._utils.arrays import Array
from .theme import DEFAULT_FONT, FigureLike, Theme, find_font_families

# Width and height in pixels.
type PixelSize = tuple[int, int]

DEFAULT_SIZE = 960, 540

# The header's layout, in figure fractions. Views draw only below HEADER_BOTTOM.
HEADER_BOTTOM = 0.88
HEADER_LEFT, HEADER_RIGHT = 0.025, 0.975
TITLE_BASELINE, SUBTITLE_BASELINE = 0.94, 0.897
TITLE_CHARACTERS_PER_INCH = 5.5  # of figure width. A longer title gets a smaller font
FIRST_WIDE_CODE_POINT = 0x2E80  # CJK characters start here, and count as two

_NO_BACKGROUND = object()  # differs from every background key


class Animation(ABC):
    """A figure and the updates to its artists from frame to frame.

    The text attributes are plain strings: `Header` draws them, and the HTML player shows them
    as page text.

    Attributes
    ----------
    animated_artists : list of Artist
        The artists that change between frames, in drawing order. All others are background.
    title, subtitle : str
    counter, warning : str
        The current frame's position in the animation, and any caveat about what it shows.
    timeline_position : int
        The key by which the player finds the corresponding frame of another animation. For a
        run it is the number of time steps processed.
    """

    title = ""
    subtitle = ""
    counter = ""
    warning = ""
    timeline_position = 0

    def __init__(self, figure: FigureLike, theme: Theme) -> None:
        self.figure = figure
        self.theme = theme
        self.animated_artists: list[Artist] = []

    @property
    def frame_count(self) -> int:
        return 1

    @abstractmethod
    def iter_frames(self, start: int) -> Iterator[None]:
        """Update the artists for each frame from index `start` on, and yield after each."""

    def iter_pages(self) -> Iterator[None]:
        """Like `iter_frames`, for the frames that a still format gets: by default the last."""
        return self.iter_frames(self.frame_count - 1)

    def get_background_key(self) -> Hashable:
        """Return a value that changes whenever the background does, as with new axis limits."""
        return None


class StaticFigure(Animation):
    """An animation of one frame, which the constructor draws completely."""

    def iter_frames(self, start: int) -> Iterator[None]:
        yield


def create_figure(size: PixelSize = DEFAULT_SIZE) -> Figure:
    """Create an Agg figure of `size` pixels. The dpi, and so the text, scales with `size`."""
    dpi = 100 * min(size[0] / DEFAULT_SIZE[0], size[1] / DEFAULT_SIZE[1])
    figure = Figure(((size[0] + 1e-6) / dpi, (size[1] + 1e-6) / dpi), dpi)
    FigureCanvasAgg(figure)
    return figure


class Blitter:
    """Draws animated artists over a cached background, many times faster than a full redraw."""

    def __init__(self, canvas: FigureCanvasAgg) -> None:
        self.canvas = canvas
        self._background_key: Hashable = _NO_BACKGROUND
        self._background: object = None

    def invalidate_background(self) -> None:
        self._background_key = _NO_BACKGROUND

    def draw_frame(self, animated_artists: Iterable[Artist], background_key: Hashable) -> None:
        """Draw into the canvas buffer. A new `background_key` redraws the background first."""
        visible_artists = [artist for artist in animated_artists if artist.get_visible()]
        if background_key != self._background_key:
            for artist in visible_artists:
                artist.set_visible(False)
            FigureCanvasAgg.draw(self.canvas)
            for artist in visible_artists:
                artist.set_visible(True)
            self._background = self.canvas.copy_from_bbox(self.canvas.figure.bbox)
            self._background_key = background_key
        else:
            self.canvas.restore_region(self._background)
        renderer = self.canvas.get_renderer()
        for artist in visible_artists:
            artist.draw(renderer)


class Header:
    """The title, subtitle, counter and warning along the top of a figure.

    A `title` other than None overrides the animation's.
    """

    def __init__(self, animation: Animation, title: str | None) -> None:
        self._animation = animation
        figure, theme = animation.figure, animation.theme
        title = animation.title if title is None else title
        title_length = sum(2 if ord(char) >= FIRST_WIDE_CODE_POINT else 1 for char in title)
        max_length = TITLE_CHARACTERS_PER_INCH * figure.bbox.width / figure.dpi
        font_size = 17 * min(1, max_length / max(title_length, 1))
        families = find_font_families(title)
        figure.text(HEADER_LEFT, TITLE_BASELINE, title, size=font_size, family=families)
        subtitle = add_cached_text(
            figure, HEADER_LEFT, SUBTITLE_BASELINE, size=10, color=theme.muted
        )
        counter = add_cached_text(
            figure, HEADER_RIGHT, TITLE_BASELINE, size=13, color=theme.muted, ha="right"
        )
        warning = add_cached_text(
            figure, HEADER_RIGHT, SUBTITLE_BASELINE, size=10, color=theme.red, ha="right"
        )
        self.animated_artists: list[Text] = [subtitle, counter, warning]

    def update_text(self) -> None:
        """Copy the strings of the animation's current frame to the artists."""
        strings = self._animation.subtitle, self._animation.counter, self._animation.warning
        for artist, string in zip(self.animated_artists, strings, strict=True):
            if string != artist.get_text():
                artist.set(text=string, family=find_font_families(string))


class CachedText(Text):
    """One line of text, assembled from cached bitmaps of its digits and of the runs between them.

    Laying out two such lines with matplotlib would take as long as the rest of a frame. Vector
    renderers, and text that needs a fallback font, use the normal layout.
    """

    def draw(self, renderer: RendererBase) -> None:
        uses_default_font = len(self.get_fontfamily()) == 1
        if not (isinstance(renderer, RendererAgg) and self.get_visible() and uses_default_font):
            super().draw(renderer)
            return
        font_pixels = renderer.points_to_pixels(self.get_fontsize())
        colour = to_hex(self.get_color())
        tokens = re.findall(r"\d|\D+", self.get_text())
        bitmaps = [_rasterize_text(token, font_pixels, colour) for token in tokens]
        x, y = self.get_transform().transform(self.get_position())
        anchor_fraction = {"left": 0, "center": 0.5, "right": 1}[self.get_horizontalalignment()]
        x -= anchor_fraction * sum(bitmap.advance for bitmap in bitmaps)
        context = renderer.new_gc()
        for bitmap in bitmaps:
            renderer.draw_image(context, round(x), round(y) - bitmap.descent, bitmap.rgba)
            x += bitmap.advance
        context.restore()


def add_cached_text(figure: FigureLike, x: float, y: float, **style: Any) -> CachedText:
    """Add an empty `CachedText` at (x, y), in figure fractions. `style` goes to matplotlib."""
    text = CachedText(x, y, transform=figure.transSubfigure, **style)
    figure.add_artist(text)
    return text


class _TextBitmap(NamedTuple):
    rgba: Array  # (height, width, 4), bottom row first
    advance: float  # in pixels
    descent: int  # pixels below the baseline


@lru_cache(maxsize=512)
def _rasterize_text(text: str, font_pixels: float, colour: str) -> _TextBitmap:
    font = ImageFont.truetype(font_manager.findfont(DEFAULT_FONT), font_pixels)
    ascent, descent = font.getmetrics()
    advance = font.getlength(text)
    image = Image.new("RGBA", (int(advance) + 2, ascent + descent), colour + "00")
    ImageDraw.Draw(image).text((0, 0), text, colour, font)
    return _TextBitmap(np.asarray(image)[::-1].copy(), advance, descent)
