"""Colour themes and the styling that they share: marker shapes, font fallback and axis ticks."""

import math
from collections.abc import Iterable, Iterator
from colorsys import hls_to_rgb
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, to_hex, to_rgb, to_rgba
from matplotlib.figure import Figure, SubFigure
from matplotlib.ft2font import FT2Font
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.ticker import (
    FixedLocator,
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullLocator,
    ScalarFormatter,
)

from .._utils import checks
from .._utils.arrays import Array, Pair

type FigureLike = Figure | SubFigure
# Keyword arguments of a matplotlib artist.
type Style = dict[str, Any]

DEFAULT_FONT = "DejaVu Sans"

HEAT_LEVELS = 40  # number of colours in the heat map
# This fraction of the heat map's colours, at the low end, is blended into the axes background.
FADE_FRACTION = 0.12
# Contribution of red, green and blue to perceived brightness (ITU-R BT.601 luma).
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])

# Markers and dash patterns keep data series distinguishable in greyscale.
SERIES_MARKERS = "oXsDv^P"
SERIES_DASHES = (0, (4, 2)), (0, (1, 1.5)), (0, (6, 2, 1, 2))

# fmt: off
_QUAIL_VERTICES: list[Pair] = [
    (-10, 1), (-5, 2.5), (-1, 3.5), (1.5, 3.5), (2, 6), (3.5, 7.3), (3.2, 9.5), (5, 11), (7.2, 10),
    (5.2, 9.2), (4.6, 7.4), (6.3, 6.6), (9, 4.8), (6.8, 4), (7.3, 0), (6, -4), (2.5, -6.5),
    (-2, -6.5), (-6, -4),
]
# fmt: on
_SHURIKEN_VERTICES = [
    (radius * math.cos(arm * math.pi / 2 + phase), radius * math.sin(arm * math.pi / 2 + phase))
    for arm in range(4)
    for radius, phase in ((1, 0.45), (0.3, 0.95))
]
QUAIL_MARKER = Path([*_QUAIL_VERTICES, _QUAIL_VERTICES[0]], closed=True)
SHURIKEN_MARKER = Path([*_SHURIKEN_VERTICES, _SHURIKEN_VERTICES[0]], closed=True)

# The rcParams that all themes share.
_BASE_RC_PARAMS: Style = {
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed position avoids measuring every tick label
    "grid.linewidth": 0.6,
    "text.parse_math": False,  # a title such as "$5 or $6" is not mathtext
    "xtick.labelsize": 9.5,
    "ytick.labelsize": 9.5,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "ytick.major.pad": 5,
    "font.size": 10.5,
    "font.family": DEFAULT_FONT,
    "legend.frameon": False,
    "legend.fontsize": 10,
    "svg.hashsalt": "ninja quail",  # replaces random element ids, so that an SVG is reproducible
    "toolbar": "none",
}


@dataclass(frozen=True)
class Theme:
    """Every colour of a figure, as "#rrggbb" strings.

    Attributes
    ----------
    figure_background, axes_background : str
        The colours around and inside the axes.
    border : str
        Axes frames and grid lines.
    wall : str
        Wall cells.
    text, muted : str
        Primary and secondary text.
    foreground : str
        The colour with the highest contrast to `axes_background`.
    blue, orange, green, pink, yellow, red : str
        Accent colours. The hues follow Okabe and Ito's colour-blind-safe palette.
    magma_range : (float, float)
        Positions in the "magma" colour map of the lowest and the highest density. Magma's
        lightness rises uniformly, so the heat map is also legible in greyscale.
    fill_colours : tuple of str
        Colours for adjacent areas. Consecutive ones also differ in brightness.
    """

    figure_background: str
    axes_background: str
    border: str
    wall: str
    text: str
    muted: str
    foreground: str
    blue: str
    orange: str
    green: str
    pink: str
    yellow: str
    red: str
    magma_range: Pair
    fill_colours: tuple[str, ...]

    @property
    def rival_colours(self) -> tuple[str, ...]:
        """Colours of the estimators that are drawn over the primary one."""
        return self.pink, self.yellow, self.red

    @property
    def series_colours(self) -> tuple[str, ...]:
        """Colours of data series of equal rank, such as runs side by side."""
        return self.orange, self.blue, self.green, *self.rival_colours, self.foreground

    @cached_property
    def heat_colours(self) -> Array:
        """The heat map's RGB colours from low to high density, (HEAT_LEVELS, 3), as uint8."""
        colours = mpl.colormaps["magma"](np.linspace(*self.magma_range, HEAT_LEVELS))[:, :3]
        opacity = np.minimum(np.linspace(0, 1, HEAT_LEVELS) / FADE_FRACTION, 1)[:, None]
        blended = colours * opacity + np.array(to_rgb(self.axes_background)) * (1 - opacity)
        return np.rint(255 * blended).astype(np.uint8)

    @property
    def colour_map(self) -> ListedColormap:
        """`heat_colours` as a matplotlib colour map."""
        return ListedColormap(self.heat_colours / 255)

    def choose_distinct_colours(self, count: int) -> list[str]:
        """Return `count` categorical colours. Red is reserved for warnings."""
        accents = [self.blue, self.orange, self.green, self.pink, self.yellow]
        if count <= len(accents):
            return accents[:count]
        # Hues are evenly spaced from orange to magenta, and the lightness alternates.
        is_dark = np.array(to_rgb(self.axes_background)) @ LUMA_WEIGHTS < 0.5
        lightness = 0.64 if is_dark else 0.38
        return [
            to_hex(hls_to_rgb(hue, lightness + 0.1 * (-1) ** index, 0.75))
            for index, hue in enumerate(np.linspace(0.07, 0.9, count))
        ]

    def style_markers(
        self, colour: str, size: float, marker: str | Path = "o", **overrides: object
    ) -> Style:
        """Return the `plot` keywords for outlined markers of `size` points, without a line."""
        style: Style = {"color": colour, "markersize": size, "marker": marker, "linestyle": ""}
        return style | {"markeredgecolor": self.axes_background, "markeredgewidth": 0.7} | overrides

    @contextmanager
    def apply_style(self) -> Iterator[None]:
        """Replace all of the user's rcParams with this theme's for the duration of the context."""
        defaults = {
            key: mpl.rcParamsDefault[key] for key in mpl.rcParamsDefault if key != "backend"
        }
        colours = {
            "figure.facecolor": self.figure_background,
            "savefig.facecolor": self.figure_background,
            "axes.facecolor": self.axes_background,
            "axes.edgecolor": self.border,
            "axes.labelcolor": self.muted,
            "grid.color": self.border,
            "text.color": self.text,
            "xtick.color": self.muted,
            "ytick.color": self.muted,
        }
        rc_params: dict[Any, Any] = defaults | _BASE_RC_PARAMS | colours
        with mpl.rc_context(rc_params):
            yield


DARK = Theme(
    figure_background="#141824",
    axes_background="#0b0d16",
    border="#2b3145",
    wall="#66708a",
    text="#eef0f6",
    muted="#a3abc0",
    foreground="#ffffff",
    blue="#56b4e9",
    orange="#e69f00",
    green="#2fd0a0",
    pink="#e08fbf",
    yellow="#f0e442",
    red="#f5533d",
    magma_range=(0.14, 0.97),
    fill_colours=("#66708a", "#f0e442", "#56b4e9", "#f5533d", "#2fd0a0", "#e69f00", "#e08fbf"),
)
LIGHT = Theme(
    figure_background="#ffffff",
    axes_background="#ffffff",
    border="#c8ccd6",
    wall="#7c8499",
    text="#14171f",
    muted="#4d5466",
    foreground="#000000",
    blue="#0068a8",
    orange="#b84d00",
    green="#007a58",
    pink="#a8327f",
    yellow="#7d6b00",
    red="#c1121f",
    magma_range=(1.0, 0.36),  # ends before black, so that dark markers are visible on the peak
    fill_colours=("#c8ccd6", "#b84d00", "#8cc8ec", "#007a58", "#f0e442", "#a8327f", "#e69f00"),
)
THEMES = {"dark": DARK, "light": LIGHT}


def get_theme(name: str) -> Theme:
    """Look up a theme in `THEMES`. Raise `ValueError` for any other `name`."""
    if not isinstance(name, str) or name not in THEMES:
        raise checks.build_error("theme", " or ".join(THEMES), name)
    return THEMES[name]


def infer_theme(ax: Axes) -> Theme:
    """Choose the theme by the brightness of a user's axes, and keep their background colour."""
    background = np.ones(3)  # a transparent figure is assumed to be composited over white
    for patch in (ax.figure.patch, ax.patch):
        *colour, opacity = to_rgba(patch.get_facecolor())
        background += opacity * (colour - background)
    theme = LIGHT if background @ LUMA_WEIGHTS > 0.5 else DARK
    red, green, blue = background.tolist()
    background_hex = to_hex((red, green, blue))
    return replace(theme, figure_background=background_hex, axes_background=background_hex)


def find_font_families(text: str) -> list[str]:
    """Return the default font family, then the installed fallbacks that `text` needs."""
    families = [DEFAULT_FONT]
    missing = {ord(char) for char in text if char.isprintable() and not char.isascii()}
    if missing:
        missing -= _read_code_points(font_manager.findfont(DEFAULT_FONT))
    for font_path in _list_system_fonts() if missing else ():
        if missing & _read_code_points(font_path):
            font_manager.fontManager.addfont(font_path)
            families.append(FT2Font(font_path).family_name)
            missing -= _read_code_points(font_path)
            if not missing:
                break
    return families


def apply_font_fallback(texts: Iterable[Text]) -> None:
    """Set the font families of each artist to those that its characters need."""
    for text in texts:
        text.set_fontfamily(find_font_families(text.get_text()))


@cache
def _list_system_fonts() -> list[str]:
    """Return the paths of the installed fonts, with regular sans-serif ones first."""
    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda path: ("Regular" not in path, "Sans" not in path, path))


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    """Return the code points that a font covers: none for an unreadable or a bitmap font."""
    try:
        font = FT2Font(font_path)
    except OSError, RuntimeError:
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


def set_log_ticks(axis: Axis, low: float, high: float, sparse: bool = False) -> None:
    """Give a logarithmic axis decimal ticks such as 0.1, 0.3, 1. `sparse` suits a short axis."""
    ratio = (high / low) ** (2.5 if sparse else 1)
    mantissas = (1.0, 2.0, 5.0) if ratio < 50 else (1.0, 3.0) if ratio < 2000 else (1.0,)
    axis.set_major_locator(LogLocator(subs=mantissas, numticks=6 if sparse else 12))
    axis.set_major_formatter(FuncFormatter(_format_log_tick))
    axis.set_minor_locator(NullLocator())


def _format_log_tick(value: float, _position: int | None) -> str:
    return f"{value:,.6f}".rstrip("0").rstrip(".") if value > 9e-7 else f"{value:g}"


def set_linear_ticks(axis: Axis, length_inches: float) -> bool:
    """Give an axis as many ticks as fit, with no offset or exponent.

    Returns whether the labels are long, in which case the caller must make space for them.
    """
    low, high = axis.get_view_interval()
    span = high - low
    decimals = max(-math.floor(math.log10(span / 5)), 0)
    label_length = max(len(f"{limit:.{decimals}f}") for limit in (low, high))
    has_long_labels = label_length > 5
    bin_count = min(max(int(length_inches / (0.085 * label_length + 0.2)), 2), 5)
    locator = MaxNLocator(bin_count, steps=[1, 2, 5, 10], min_n_ticks=2)
    # A long label at either end of the axis would overflow the panel.
    ticks = locator.tick_values(low + span * 0.07, high - span * 0.07)
    inner_ticks = [tick for tick in ticks if abs(2 * tick - low - high) <= 0.86 * span]
    axis.set_major_locator(FixedLocator(inner_ticks) if has_long_labels else locator)
    formatter = ScalarFormatter(useOffset=False)
    formatter.set_scientific(False)
    axis.set_major_formatter(formatter)
    return has_long_labels
