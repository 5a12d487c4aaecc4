"""The options that `locate` and `track` share, and the kinds of measurement that they accept."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from .._utils import checks
from .._utils.output import FilePath

MEASUREMENT_UNITS = {
    "bearing": "degrees",
    "range": "lengths",
    "arrival": "seconds",
    "rssi": "decibels",
    "position": "lengths",
}
MEASUREMENT_KINDS = tuple(MEASUREMENT_UNITS)
#: The kinds that are measured from a station.
STATION_KINDS = "bearing", "range", "arrival", "rssi"
#: The kinds that depend on the slant range, and so on the station's height.
SLANT_RANGE_KINDS = "range", "arrival", "rssi"
SPEED_OF_SOUND = 343.0  # in air, m/s


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options of `locate` and `track`. Each field is also a command-line flag.

    Lengths are in the unit of the columns x and y, or in metres with lon and lat.

    Parameters
    ----------
    sigma : float or mapping of str to float, optional
        Standard deviation of the measurement noise, in the measurement's unit: one value, or one
        per kind ("bearing", "range", "arrival", "rssi", "position"). A `sigma` column overrides it.
    calibrate : path, optional
        File of trials with true positions, from which the noise is estimated and the 95% regions
        are scaled. It excludes `sigma` and `level`.
    outliers : float, optional
        Probability that a measurement is an outlier, from 0 to 0.9. Default: the calibrated
        value, or 0.05.
    level : float or mapping of str to float, optional
        RSSI in dB at a distance of 1: one value, or one per station name.
    exponent : float, optional
        Path-loss exponent. Default: the calibrated value, or 2.
    height : float, optional
        Height of the target, on the scale of the column z. Required if the stations have a z.
    stations : path, optional
        Table of station positions, joined to the measurements on the station name.
    sheet : str, optional
        Name of the worksheet that holds the measurements. Default: found by its header.
    area : path, optional
        GeoJSON file of polygons, outside which the target cannot be.
    fix : str, optional
        Name of the only fix, or epoch of a track, to return.
    group : sequence of str or str, optional
        Headers of the columns that identify a fix, or a track: a sequence, or one comma-separated
        string. "none" puts all rows in one group. Default: for `locate`, the `fix` column.
    max_range : float, optional
        Largest distance at which a station can detect the target. It bounds the search area.
    crs : str, optional
        Coordinate reference system, such as "EPSG:32633", or "local" for plain Cartesian
        coordinates. Default: EPSG:4326 for lon and lat, and none for x and y.
    declination : float, default 0
        Magnetic declination in degrees, east positive. It is added to each bearing.
    north : {"true", "grid"}, default "true"
        Whether bearings are measured from true north or from the +y axis of `crs`.
    speed : float, optional
        Propagation speed for arrival times, in the unit of length per second. Default: 343 m/s.
    columns : mapping of str to str, optional
        Headers by column role, such as {"bearing": "Direction"}. "none" disables a role.
    dates : {"dmy", "mdy", "ymd"}, optional
        Order of day, month and year, for dates that are ambiguous.
    time_format : str, optional
        Pattern for `datetime.strptime`, for times in a format that is not recognized.
    """

    sigma: float | Mapping[str, float] | None = None
    calibrate: FilePath | None = None
    outliers: float | None = None
    level: float | Mapping[str, float] | None = None
    exponent: float | None = None
    height: float | None = None
    stations: FilePath | None = None
    sheet: str | None = None
    area: FilePath | None = None
    fix: str | None = None
    group: Sequence[str] | None = None
    max_range: float | None = None
    crs: str | None = None
    declination: float = 0.0
    north: str = "true"
    speed: float | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    dates: str | None = None
    time_format: str | None = None

    def __post_init__(self) -> None:
        self._validate_noise()
        self._validate_path_loss()
        if self.height is not None:
            checks.require_number("height", self.height)
        if self.max_range is not None:
            checks.require_positive("max_range", self.max_range)
        checks.require_number("declination", self.declination, -180, 180)
        if self.speed is not None:
            checks.require_positive("speed", self.speed)
        if self.north not in ("true", "grid"):
            raise checks.build_error("--north", "true or grid", self.north)
        if self.dates not in (None, "dmy", "mdy", "ymd"):
            raise checks.build_error("--dates", "dmy, mdy or ymd", self.dates)
        if isinstance(self.group, str):
            checks.set_fields(self, group=[name.strip() for name in self.group.split(",")])

    @property
    def input_paths(self) -> list[FilePath]:
        """The files that the settings refer to."""
        return [path for path in (self.calibrate, self.stations, self.area) if path]

    def get_sigma(self, kind: str) -> float | None:
        """Return the stated sigma for a kind of measurement, or None if there is none."""
        return self.sigma.get(kind) if isinstance(self.sigma, Mapping) else self.sigma

    def get_speed(self, metres_per_unit: float) -> float:
        """Return the propagation speed in the unit of length per second.

        A `speed` within 10% of 343 is rejected unless the unit is the metre: it is probably in m/s.
        """
        if self.speed is None:
            return SPEED_OF_SOUND / metres_per_unit
        if abs(metres_per_unit - 1) > 0.01 and abs(self.speed / SPEED_OF_SOUND - 1) < 0.1:
            raise ValueError(
                f"--speed must be in the unit of x and y ({metres_per_unit:.4g} m) per second, got "
                f"{self.speed:g}: for {self.speed:g} m/s, give {self.speed / metres_per_unit:.5g}"
            )
        return self.speed

    def _validate_noise(self) -> None:
        if self.sigma is not None and self.calibrate is not None:
            raise ValueError("--sigma and --calibrate are mutually exclusive: give only one")
        for kind in self.sigma if isinstance(self.sigma, Mapping) else MEASUREMENT_KINDS:
            if kind not in MEASUREMENT_KINDS:
                allowed = "one of " + ", ".join(MEASUREMENT_KINDS)
                raise checks.build_error("a measurement kind in --sigma", allowed, kind)
            if (sigma := self.get_sigma(kind)) is not None:
                checks.require_positive("sigma", sigma)
        if self.outliers is not None:
            checks.require_number("outliers", self.outliers, 0, 0.9)

    def _validate_path_loss(self) -> None:
        if self.level is not None and self.calibrate is not None:
            raise ValueError("--level and --calibrate are mutually exclusive: give only one")
        for level in self.level.values() if isinstance(self.level, Mapping) else [self.level]:
            if level is not None:
                checks.require_number("level", level)
        if self.exponent is not None:
            checks.require_positive("exponent", self.exponent)


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings`, as keywords of `locate` and `track`."""

    sigma: float | Mapping[str, float] | None
    calibrate: FilePath | None
    outliers: float | None
    level: float | Mapping[str, float] | None
    exponent: float | None
    height: float | None
    stations: FilePath | None
    sheet: str | None
    area: FilePath | None
    fix: str | None
    group: Sequence[str] | None
    max_range: float | None
    crs: str | None
    declination: float
    north: str
    speed: float | None
    columns: Mapping[str, str]
    dates: str | None
    time_format: str | None


def append_settings_docstring[F: Callable[..., object]](function: F) -> F:
    """Append the parameters of `Settings` to a docstring, so that `help()` shows each keyword."""
    if function.__doc__ and Settings.__doc__:  # python -OO removes docstrings
        _, _, parameters = inspect.cleandoc(Settings.__doc__).partition("Parameters\n----------\n")
        docstring = inspect.cleandoc(function.__doc__)
        function.__doc__ = f"{docstring}\n\nOther Parameters\n----------------\n{parameters}\n"
    return function
