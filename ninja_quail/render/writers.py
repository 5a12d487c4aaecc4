"""Output formats: GIF, MP4, an HTML player, PNG, SVG and PDF.

To add a format, write a function with the `FormatWriter` signature and register it under its
suffix in `WRITERS`, at the end of this module; that table is the only dispatch. Add a still format
to `STILL_SUFFIXES` as well. `Hunt.save`, `Sweep.save` and `Results.save` also write tables, and
have their own lists of suffixes, in `hunt.py`, `experiments/sweeps.py` and
`field/writers/results.py`. Add the suffix to each one that should accept it, and to the help of
`--out` in `cli/`.

The GIF and the player use inter-frame compression. Frames are quantized to one fixed palette of
256 colours, and a delta frame stores only the pixels that changed. That keeps the files small and
free of flicker. Frames are streamed, so a GIF or an MP4 needs memory for only one.
"""

import base64
import html
import io
import json
import shutil
import signal
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import product
from pathlib import Path
from string import Template
from typing import BinaryIO, NamedTuple, Unpack, cast

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import GifImagePlugin, Image
lazy from matplotlib.backends.backend_pdf import PdfPages

from .._utils import checks
from .._utils.arrays import Array
from .._utils.execution import Progress, no_progress
from .._utils.output import FilePath, OutputKeywords, validate_output_path, write_atomically
from .animation import (
    DEFAULT_SIZE,
    HEADER_BOTTOM,
    Animation,
    Blitter,
    Header,
    PixelSize,
    create_figure,
)
from .theme import Theme, get_theme

# Builds an animation on an empty figure.
type AnimationFactory = Callable[[Figure, Theme], Animation]
# Writes an animation to the given temporary path, which then replaces `OutputOptions.path`.
type FormatWriter = Callable[[Path, AnimationFactory, OutputOptions], None]

STILL_SUFFIXES = ".png", ".svg", ".pdf"

DEFAULT_FPS = 10.0
MIN_FPS, MAX_FPS = 0.1, 50  # viewers slow a faster GIF down
MIN_SIDE_PIXELS, MAX_SIDE_PIXELS = 100, 8000
LAST_FRAME_SECONDS = 2.5  # duration of the last frame of a GIF or an MP4
# The player stores a key frame this often, so that a seek decodes only a few delta frames.
KEY_FRAME_INTERVAL = 12
TRANSPARENT_INDEX = 0  # the palette index of an unchanged pixel
RGB_MASK = 0xFFFFFF  # removes alpha from RGBA packed as a little-endian uint32
MAX_FFMPEG_ERROR_BYTES = 500  # of ffmpeg's stderr that an error message quotes


@dataclass(frozen=True, init=False)
class OutputOptions:
    """The destination and appearance of a figure, whatever it shows.

    The constructor validates everything, so call it before a long computation to fail early.

    Parameters
    ----------
    path : str or path-like
        The output file. Its suffix selects the format: .gif, .mp4, .html, .png, .svg or .pdf.
        A missing parent directory is created.
    fps : float, default 10
        Frames per second, from 0.1 to 50.
    size : (int, int), default (960, 540)
        Width and height in pixels, each from 100 to 8000.
    title : str, optional
        Replaces the figure's own title.
    theme : {"dark", "light"}, default "dark"
        The attribute of this name holds the corresponding `Theme`.
    progress : callable, optional
        Wraps the loop over frames, as `tqdm` does.

    Raises
    ------
    ValueError
        If a value is out of range, `path` is not writable, or it is an .mp4 and ffmpeg is missing.
    """

    path: Path
    fps: float
    size: PixelSize
    title: str | None
    theme: Theme
    progress: Progress

    def __init__(
        self,
        path: FilePath,
        *,
        fps: float = DEFAULT_FPS,
        size: PixelSize = DEFAULT_SIZE,
        title: str | None = None,
        theme: str = "dark",
        progress: Progress = no_progress,
    ) -> None:
        checks.set_fields(
            self,
            title=title,
            progress=progress,
            theme=get_theme(theme),
            fps=checks.require_number("fps", fps, MIN_FPS, MAX_FPS),
            size=_validate_size(size),
            path=validate_output_path(path, tuple(WRITERS)),
        )
        if self.suffix == ".mp4" and not shutil.which("ffmpeg"):
            raise ValueError(
                ".mp4 output needs ffmpeg, which is not on the PATH: install it, or use .gif"
            )

    @property
    def suffix(self) -> str:
        """The suffix of `path`, in lower case."""
        return self.path.suffix.lower()


def _validate_size(size: PixelSize) -> PixelSize:
    width, height = checks.require_pair("size", size)
    return (
        checks.require_integer("the width in size", width, MIN_SIDE_PIXELS, MAX_SIDE_PIXELS),
        checks.require_integer("the height in size", height, MIN_SIDE_PIXELS, MAX_SIDE_PIXELS),
    )


def save_animation(
    factory: AnimationFactory, path: FilePath, **options: Unpack[OutputKeywords]
) -> Path:
    """Write the animation that `factory` builds, atomically, in the format of `path`'s suffix."""
    output = OutputOptions(path, **options)
    with output.theme.apply_style(), write_atomically(output.path) as temporary_path:
        WRITERS[output.suffix](temporary_path, factory, output)
    return output.path


def save_player(factories: Mapping[str, AnimationFactory], output: OutputOptions) -> Path:
    """Write an HTML player with a slider that selects one of several animations by its label."""
    with output.theme.apply_style(), write_atomically(output.path) as temporary_path:
        temporary_path.write_text(_build_player_html(factories, output), encoding="utf-8")
    return output.path


# Frame sources for the writers


def _build_animation(factory: AnimationFactory, output: OutputOptions) -> Animation:
    return factory(create_figure(output.size), output.theme)


def _render_frames(
    animation: Animation, output: OutputOptions, header: Header | None = None
) -> Iterator[Array]:
    """Yield each frame as RGBA, (height, width, 4). The next frame overwrites the buffer."""
    blitter = Blitter(cast(FigureCanvasAgg, animation.figure.canvas))
    header_artists = header.animated_artists if header else []
    for _ in output.progress(animation.iter_frames(0), total=animation.frame_count, desc="drawing"):
        if header:
            header.update_text()
        artists = [*animation.animated_artists, *header_artists]
        blitter.draw_frame(artists, animation.get_background_key())
        yield np.asarray(blitter.canvas.buffer_rgba())


def _render_timed_frames(
    animation: Animation, output: OutputOptions
) -> Iterator[tuple[Array, int]]:
    """Yield each frame, with the header, and its duration in frame periods."""
    last_frame_periods = max(1, round(LAST_FRAME_SECONDS * output.fps))
    frames = _render_frames(animation, output, Header(animation, output.title))
    for index, rgba in enumerate(frames):
        yield rgba, last_frame_periods if index == animation.frame_count - 1 else 1


def _iter_page_figures(animation: Animation, output: OutputOptions) -> Iterator[Figure]:
    """Yield the figure, with the header, once it is updated for each page of a still format."""
    header = Header(animation, output.title)
    for _ in output.progress(animation.iter_pages(), desc="drawing"):
        header.update_text()
        yield cast(Figure, animation.figure)


# Palette quantization and delta encoding


@cache
def _build_palette(theme: Theme) -> Array:
    """Return the theme's RGB palette, (256, 3), as uint8.

    It holds the heat map, a darker and a lighter copy of it, gradients from each line colour to
    its background for antialiased edges, and a coarse RGB cube for all other colours.
    """

    def build_gradient(colour: str, background: str, count: int) -> Array:
        return np.linspace(to_rgb(colour), to_rgb(background), count) * 255

    accents = theme.blue, theme.orange, theme.green, *theme.rival_colours
    line_colours = *accents, theme.foreground, theme.muted
    sections = [
        np.zeros((1, 3)),  # TRANSPARENT_INDEX
        theme.heat_colours,
        theme.heat_colours[10::4] * 0.55,
        theme.heat_colours[6::4] * 0.5 + 127,
        *(build_gradient(colour, theme.axes_background, 11) for colour in line_colours),
        build_gradient(theme.text, theme.figure_background, 14),
        build_gradient(theme.wall, theme.border, 4),
        build_gradient(theme.border, theme.axes_background, 4),
        255 * np.array([to_rgb(colour) for colour in theme.fill_colours]),
        np.array(list(product((40, 110, 175, 240), repeat=3))),
    ]
    colours = np.rint(np.concatenate(sections))
    return np.pad(colours, ((0, 256 - len(colours)), (0, 0))).astype(np.uint8)


class _EncodedFrame(NamedTuple):
    """An image of palette indices, and its offset in pixels from the frame's top left corner."""

    image: Image.Image
    left: int
    top: int


class _DeltaEncoder:
    """Encodes RGBA frames, (height, width, 4), in sequence. It stores only the previous frame."""

    def __init__(self, theme: Theme) -> None:
        self._palette = _build_palette(theme)
        self._previous_pixels: Array | None = None
        # Lookup table from packed RGB to palette index, filled on demand: 0 means not yet
        # computed. The operating system allocates only the memory pages that are touched.
        self._index_cache = np.zeros(2**24, dtype=np.uint8)

    def encode_key_frame(self, rgba: Array) -> _EncodedFrame:
        self._previous_pixels = rgba.view("<u4")[..., 0].copy()
        indices = self._quantize_colours(self._previous_pixels & RGB_MASK)
        return _EncodedFrame(Image.fromarray(indices), 0, 0)

    def encode_delta_frame(self, rgba: Array) -> _EncodedFrame:
        """Encode the bounding box of the changed pixels. The first frame becomes a key frame."""
        if self._previous_pixels is None:
            return self.encode_key_frame(rgba)
        pixels = rgba.view("<u4")[..., 0]
        changed = np.flatnonzero(pixels != self._previous_pixels)
        if not len(changed):  # an image needs at least one pixel
            changed = np.zeros(1, dtype=np.intp)
        colours = pixels.take(changed)
        self._previous_pixels.put(changed, colours)
        rows, columns = np.divmod(changed, pixels.shape[1])
        top, left = int(rows[0]), int(columns.min())
        indices = np.zeros((rows[-1] + 1 - top, columns.max() + 1 - left), dtype=np.uint8)
        indices[rows - top, columns - left] = self._quantize_colours(colours & RGB_MASK)
        return _EncodedFrame(Image.fromarray(indices), left, top)

    def _quantize_colours(self, colours: Array) -> Array:
        """Return the index of the nearest opaque palette colour to each packed RGB value."""
        indices = self._index_cache.take(colours)
        if not indices.all():
            uncached = colours[indices == 0]
            # Most values repeat their predecessor, and dropping those shortens the sort.
            starts_run = np.append(True, uncached[1:] != uncached[:-1])
            uncached = np.unique(uncached[starts_run])
            rgb = uncached.view(np.uint8).reshape(-1, 4)[:, :3].astype(np.float32)
            opaque = self._palette[1:].astype(np.float32)
            # The squared Euclidean distance, less the term |rgb|², which does not affect argmin.
            distances = (opaque**2).sum(axis=1) - 2 * rgb @ opaque.T
            self._index_cache[uncached] = 1 + distances.argmin(axis=1)
            indices = self._index_cache.take(colours)
        return indices


# Formats


class _GifStream:
    """Writes a looping GIF89a file frame by frame, with a global palette and delta frames."""

    def __init__(self, file: BinaryIO, output: OutputOptions) -> None:
        self._file = file
        self._fps = output.fps
        self._elapsed_periods = 0
        self._encoder = _DeltaEncoder(output.theme)
        screen_descriptor = struct.pack("<HHBBB", *output.size, 0xF7, 0, 0)
        file.write(b"GIF89a" + screen_descriptor + _build_palette(output.theme).tobytes())
        file.write(b"!\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00")  # loop indefinitely

    def write_frame(self, rgba: Array, periods: int) -> None:
        """Append `rgba`, (height, width, 4), with a duration of `periods` / fps seconds."""
        image, left, top = self._encoder.encode_delta_frame(rgba)
        start, end = self._elapsed_periods, self._elapsed_periods + periods
        self._elapsed_periods = end
        # GIF delays are in centiseconds. Rounding the cumulative time keeps the mean rate exact.
        centiseconds = round(100 * end / self._fps) - round(100 * start / self._fps)
        transparency = {"transparency": TRANSPARENT_INDEX} if start else {}
        blocks = GifImagePlugin.getdata(
            image, (left, top), duration=10 * centiseconds, disposal=1, **transparency
        )
        self._file.writelines(blocks)

    def write_trailer(self) -> None:
        self._file.write(b";")


def _write_gif(path: Path, factory: AnimationFactory, output: OutputOptions) -> None:
    animation = _build_animation(factory, output)
    with path.open("wb") as file:
        stream = _GifStream(file, output)
        for rgba, periods in _render_timed_frames(animation, output):
            stream.write_frame(rgba, periods)
        stream.write_trailer()


def _write_mp4(path: Path, factory: AnimationFactory, output: OutputOptions) -> None:
    """Pipe raw frames to ffmpeg."""
    animation = _build_animation(factory, output)
    width, height = output.size
    source = f"-f rawvideo -pix_fmt rgba -s {width}x{height} -r {output.fps} -i -"
    # Video players need even dimensions, and guess the colour space wrongly unless it is tagged.
    filters = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2,scale=out_color_matrix=bt709 -pix_fmt yuv420p"
    tags = "-colorspace bt709 -color_primaries bt709 -color_trc bt709 -color_range tv"
    preset = "-preset veryfast"  # twice as fast as the default, with no loss on flat colours
    command = ["ffmpeg", "-v", "error", *f"{source} {filters} {tags} {preset}".split(), str(path)]
    # stderr goes to a file: an unread pipe would fill up and block ffmpeg.
    with tempfile.TemporaryFile() as stderr_file:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr_file) as ffmpeg:
            assert ffmpeg.stdin is not None
            with suppress(BrokenPipeError):  # the cause is in ffmpeg's stderr, reported below
                for rgba, periods in _render_timed_frames(animation, output):
                    ffmpeg.stdin.writelines([rgba.tobytes()] * periods)
            ffmpeg.communicate()
        if ffmpeg.returncode:
            stderr_file.seek(0)
            stderr_tail = stderr_file.read()[-MAX_FFMPEG_ERROR_BYTES:].decode(errors="replace")
            status = ffmpeg.returncode  # negative if a signal killed it, and then stderr is empty
            exit_reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            reason = " ".join(stderr_tail.split()) or exit_reason
            raise ValueError(f"cannot write {output.path}: ffmpeg failed: {reason}")


def _write_html(path: Path, factory: AnimationFactory, output: OutputOptions) -> None:
    path.write_text(_build_player_html({"": factory}, output), encoding="utf-8")


def _build_player_html(factories: Mapping[str, AnimationFactory], output: OutputOptions) -> str:
    """Fill in player.html, a self-contained page. Its script documents the JSON format.

    The header is cropped from each frame, because the page shows it as text.
    """
    width, height = output.size
    header_height = round(height * (1 - HEADER_BOTTOM))
    encoder = _DeltaEncoder(output.theme)
    animations, titles = [], []
    for label, factory in factories.items():
        animation = _build_animation(factory, output)
        frames = []
        for index, rgba in enumerate(_render_frames(animation, output)):
            is_key_frame = index % KEY_FRAME_INTERVAL == 0
            encode = encoder.encode_key_frame if is_key_frame else encoder.encode_delta_frame
            image, left, top = encode(rgba[header_height:])
            frames.append(
                {
                    "position": animation.timeline_position,
                    "counter": animation.counter,
                    "warning": animation.warning,
                    "isKeyFrame": is_key_frame,
                    "left": left,
                    "top": top,
                    "png": _encode_base64_png(image, output.theme),
                }
            )
        animations.append({"label": label, "subtitle": animation.subtitle, "frames": frames})
        titles.append(animation.title)
    # With "<" escaped, no label can close the script element that holds the JSON.
    data = json.dumps({"fps": output.fps, "animations": animations}).replace("<", "\\u003c")
    template = Template(files(__package__).joinpath("player.html").read_text("utf-8"))
    return template.substitute(
        vars(output.theme),
        title=html.escape(titles[0] if output.title is None else output.title),
        width=width,
        height=height - header_height,
        data=data,
    )


def _encode_base64_png(indexed_image: Image.Image, theme: Theme) -> str:
    indexed_image.putpalette(_build_palette(theme).tobytes())
    with io.BytesIO() as buffer:
        indexed_image.save(buffer, "png", transparency=TRANSPARENT_INDEX, compress_level=3)
        return base64.b64encode(buffer.getvalue()).decode()


def _write_image(path: Path, factory: AnimationFactory, output: OutputOptions) -> None:
    """Write one page with `savefig`. Omitting the date makes the file reproducible."""
    figures = _iter_page_figures(_build_animation(factory, output), output)
    next(figures).savefig(path, metadata={"Date": None})


def _write_pdf(path: Path, factory: AnimationFactory, output: OutputOptions) -> None:
    animation = _build_animation(factory, output)
    with PdfPages(path, metadata={"CreationDate": None}) as document:
        for figure in _iter_page_figures(animation, output):
            document.savefig(figure)


# The output formats, by suffix. Register a new one here.
WRITERS: dict[str, FormatWriter] = {
    ".gif": _write_gif,
    ".mp4": _write_mp4,
    ".html": _write_html,
    ".png": _write_image,
    ".svg": _write_image,
    ".pdf": _write_pdf,
}
