"""The geometry with which a measurement is drawn.

Each built-in sensor has a closed-form locus of target positions: a point for a position, a ray
for a bearing, a circle for a range, a signal strength (RSSI) or a detection, and hyperbolas for
time differences of arrival (TDOA). Any other sensor is drawn as a level set of its log likelihood,
so a new sensor needs no code here.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import contourpy
import numpy as np

from .._utils import checks
from .._utils.arrays import Array, Point
from ..distributions.base import Measurement
from ..grid import Extent, Grid
from ..sensors import (
    ArrivalSensor,
    BearingSensor,
    DetectionSensor,
    PositionSensor,
    RangeSensor,
    Sensor,
    SignalSensor,
    get_distribution,
)

# The sensors that `_trace_locus` draws in closed form, with their names in legends and subtitles.
# List a sensor here only if that function has a branch for it: others get a likelihood contour.
SENSOR_NAMES = {
    PositionSensor: "position",
    BearingSensor: "bearing",
    RangeSensor: "range",
    SignalSensor: "signal",
    ArrivalSensor: "time difference",
    DetectionSensor: "detection",
}
MAX_TDOA_MICROPHONES = 8  # hyperbolas are drawn for those with the earliest arrivals

# The level set lies this far below the maximum log likelihood: two sigmas for Gaussian noise.
LOG_LIKELIHOOD_DROP = 2.0
SAMPLES_PER_SIDE = 96  # of the likelihood, along the viewport's longer side
# A ridge that is too thin for those samples is widened to this fraction of the viewport.
MIN_REGION_FRACTION = 0.02
STIPPLE_INTERVAL = 4  # samples between stipple dots, along each axis

_SEPARATOR = np.full((1, 2), np.nan)  # breaks a matplotlib line
# A curve parameter from -1 to 1 with samples concentrated near 0. Callers map 0 to the part of
# the curve that is nearest to the viewport, so that it stays accurate at any zoom.
_CURVE_PARAMETER = (
    np.sinh(np.linspace(-4, 4, 241)) / np.sinh(4) * np.abs(np.linspace(-1, 1, 241)) ** 0.5
)


def get_sensor_name(sensor: Sensor) -> str:
    """Return the name of the sensor's kind in figures. The default is its class name."""
    names = (name for sensor_type, name in SENSOR_NAMES.items() if isinstance(sensor, sensor_type))
    return next(names, type(sensor).__name__)


def has_closed_form_locus(sensor: Sensor) -> bool:
    return isinstance(sensor, tuple(SENSOR_NAMES))


def get_sensor_positions(sensors: Iterable[Sensor]) -> Array:
    """Return the distinct positions, (count, 2), of those sensors that have one."""
    positions = [np.reshape(getattr(sensor, "at", ()), (-1, 2)) for sensor in sensors]
    return np.unique(np.concatenate([np.empty((0, 2)), *positions]), axis=0)


def join_curves(curves: Sequence[Array]) -> Array:
    """Concatenate polylines into one, (points, 2), with rows of NaN around each."""
    return np.concatenate([_SEPARATOR, *(part for curve in curves for part in (curve, _SEPARATOR))])


def compute_measurement_curves(
    measurements: Iterable[tuple[Sensor, Measurement]], viewport: Extent
) -> Array:
    """Return the closed-form loci of the measurements, (points, 2), separated by NaN."""
    left, right, bottom, top = viewport
    view_centre = np.array([left + right, bottom + top]) / 2
    view_span = right - left + top - bottom
    curves = []
    for sensor, measurement in measurements:
        if has_closed_form_locus(sensor):
            value = checks.require_array("reading", measurement)
            curves += _trace_locus(sensor, value, view_centre, view_span)
    return join_curves(curves)


def _trace_locus(
    sensor: Sensor, measurement: Array, view_centre: Array, view_span: float
) -> list[Array]:
    if isinstance(sensor, BearingSensor):
        bearing = np.radians(measurement)
        direction = np.array([np.sin(bearing), np.cos(bearing)])
        distance_to_view = (view_centre - sensor.at) @ direction
        distances = np.maximum([distance_to_view - view_span, distance_to_view + view_span], 0)
        return [sensor.at + np.outer(distances, direction)]
    if isinstance(sensor, RangeSensor | SignalSensor):
        value = float(measurement)
        slant_range = (
            sensor.invert_path_loss(value) if isinstance(sensor, SignalSensor) else max(value, 0)
        )
        ground_range = max(slant_range**2 - sensor.height**2, 0) ** 0.5
        return [trace_circle(sensor.at, ground_range, view_centre)]
    if isinstance(sensor, DetectionSensor) and measurement == 1:
        return [trace_circle(sensor.at, sensor.reach, view_centre)]
    if isinstance(sensor, ArrivalSensor):
        earliest = np.argsort(measurement)[:MAX_TDOA_MICROPHONES]
        indices = sorted(index for index in earliest if np.isfinite(measurement[index]))
        range_differences = (measurement[indices[:-1]] - measurement[indices[1:]]) * sensor.speed
        microphones = np.column_stack([np.array(sensor.at), sensor.heights])
        return [
            _trace_hyperbola(microphones[first], microphones[second], difference, view_centre)
            for (first, second), difference in zip(
                pairwise(indices), range_differences, strict=True
            )
        ]
    return []


def trace_circle(centre: Point, radius: float, view_centre: Array) -> Array:
    """Return points on a circle, (points, 2), densest in the direction of `view_centre`."""
    view_angle = np.arctan2(view_centre[1] - centre[1], view_centre[0] - centre[0])
    angles = view_angle + np.pi * _CURVE_PARAMETER
    return centre + radius * np.column_stack([np.cos(angles), np.sin(angles)])


def _trace_hyperbola(
    first: Array, second: Array, range_difference: float, view_centre: Array
) -> Array:
    """Return the ground points p, (points, 2), with |p − first| − |p − second| = range_difference.

    `first` and `second` are microphone positions (x, y, height). The curve is empty if
    `range_difference` is at least their horizontal distance.
    """
    centre = (first + second)[:2] / 2
    half_baseline = (second - first)[:2] / 2
    focal_distance = np.hypot(*half_baseline)
    if abs(range_difference) / 2 >= focal_distance:
        return _SEPARATOR
    axis = half_baseline / focal_distance
    normal = np.array([-axis[1], axis[0]])
    # The coordinate along `axis` is linear in the range r to `second`: slope × r + intercept.
    slope = range_difference / (2 * focal_distance)
    intercept = (range_difference**2 - first[2] ** 2 + second[2] ** 2) / (4 * focal_distance)
    intercept_from_focus = intercept - focal_distance
    slope_complement = 1 - slope**2
    semi_minor = np.sqrt(second[2] ** 2 + intercept_from_focus**2 / slope_complement)
    semi_minor = max(semi_minor, 1e-9 * focal_distance)
    # The coordinate along `normal` is semi_minor × sinh(angle), for a hyperbolic angle.
    angles = np.arcsinh((view_centre - centre) @ normal / semi_minor) + 6 * _CURVE_PARAMETER
    range_offset = slope * intercept_from_focus / slope_complement
    ranges = range_offset + semi_minor * np.cosh(angles) / np.sqrt(slope_complement)
    axial = slope * ranges + intercept
    return centre + np.outer(axial, axis) + np.outer(semi_minor * np.sinh(angles), normal)


def compute_likelihood_region(
    sensor: Sensor, measurement: Measurement, grid: Grid, viewport: Extent
) -> tuple[Array, Array]:
    """Find the region of high likelihood within the viewport, for any sensor.

    Returns its contour, separated by NaN, and points that stipple its interior, each (points, 2).
    """
    grid_box = np.reshape(grid.extent, (2, 2)).T
    visible_box = np.clip(np.reshape(viewport, (2, 2)).T, grid.extent[::2], grid.extent[1::2])
    x, y, log_likelihood = _sample_log_likelihood(sensor, measurement, visible_box)
    _, _, grid_log_likelihood = _sample_log_likelihood(sensor, measurement, grid_box)
    level = max(log_likelihood.max(), grid_log_likelihood.max()) - LOG_LIKELIHOOD_DROP
    if log_likelihood.max() >= level:
        feasible = log_likelihood[log_likelihood > -checks.MAX_MAGNITUDE]
        min_sample_count = round(MIN_REGION_FRACTION * log_likelihood.size)
        level = min(level, np.sort(feasible)[-min_sample_count:].min(initial=level))
    clipped = np.maximum(log_likelihood, level - LOG_LIKELIHOOD_DROP)
    contours = contourpy.contour_generator(x, y, clipped, line_type="Separate").lines(level)
    subsample = slice(STIPPLE_INTERVAL // 2, None, STIPPLE_INTERVAL)
    rows, columns = np.nonzero(log_likelihood[subsample, subsample] >= level)
    stipple = np.column_stack([x[subsample][columns], y[subsample][rows]])
    return join_curves(cast(list[Array], contours)), stipple


def _sample_log_likelihood(
    sensor: Sensor, measurement: Measurement, box: Array
) -> tuple[Array, Array, Array]:
    """Return x, y and the log likelihood [iy, ix] within `box`, [[left, bottom], [right, top]]."""
    sides = box[1] - box[0]
    counts = np.maximum(np.rint(SAMPLES_PER_SIDE * sides / sides.max()), STIPPLE_INTERVAL)
    x, y = (
        low + (high - low) * np.arange(0.5, count) / count
        for low, high, count in zip(*box, counts, strict=True)
    )
    distribution = get_distribution(sensor, x[None, :], y[:, None])
    value = distribution.accept(measurement)
    log_likelihood = np.zeros(()) if value is None else distribution.log_density(value)
    # It may be undefined at positions that no filter evaluated, such as inside a wall.
    finite = np.nan_to_num(log_likelihood, nan=-checks.MAX_MAGNITUDE, neginf=-checks.MAX_MAGNITUDE)
    return x, y, np.broadcast_to(finite, (len(y), len(x)))
