"""Conversion of estimates to the map views of `render`, all in one estimate's local projection."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
import shapely

from ..._utils.arrays import Array
from ..._utils.output import OutputKeywords
from ...belief import Belief
from ...filters.protocol import Step
from ...grid import Extent
from ...render.frame_data import FrameData
from ...render.panels.basemap import Basemap, Georeference, Polygon
from ...render.sensor_geometry import compute_measurement_curves, get_sensor_positions, join_curves
from ...render.views.maps import (
    MAX_LABELLED_ESTIMATES,
    MapEstimate,
    MapView,
    MeasurementCurves,
    OverviewMap,
)
from ...render.writers import STILL_SUFFIXES, save_animation
from ...sensors import BearingSensor
from ..estimation.estimate import Estimate
from ..estimation.noise import SensorMeasurement
from ..geometry.domain import Domain, extract_rings
from ..geometry.projection import LocalProjection, compute_unit_vectors

#: With more fixes, their lines of position are not drawn.
MAX_FIXES_WITH_CURVES = 12
#: A bearing is drawn beyond its fix by this fraction of the distance.
BEARING_OVERSHOOT = 0.15
#: A circle or hyperbola is drawn within this fraction of the map's size from its fix.
CURVE_RADIUS_FRACTION = 0.12
#: A longer outline is simplified to about this many vertices.
MAX_OUTLINE_VERTICES = 80
#: Among a few regions, one that exceeds the median size by this factor may extend beyond the
#: viewport. Among many, so may any that is large relative to the spread of the estimates.
MAX_REGION_SIZE_RATIO = 3


def save_figure(
    estimates: Sequence[Estimate],
    domain: Domain | None,
    is_track: bool,
    input_name: str,
    path: Path,
    **options: Unpack[OutputKeywords],
) -> Path:
    """Write the posterior of a single estimate, the animation of a track, or an overview map."""
    located = [estimate for estimate in estimates if estimate.point is not None]
    if not located:
        raise ValueError("a map needs a located fix, but there is none: see the statuses in a .csv")
    builder = _MapBuilder(located, domain)
    basemap = builder.build_basemap()
    markers = builder.map_estimates
    if len(located) == 1 or (is_track and path.suffix.lower() not in STILL_SUFFIXES):
        frame_data = builder.build_frame_data(input_name, basemap)
        return save_animation(
            lambda figure, theme: MapView(figure, theme, frame_data, markers, basemap),
            path,
            **options,
        )
    curves = []
    if len(located) <= MAX_FIXES_WITH_CURVES and not is_track:
        radius = CURVE_RADIUS_FRACTION * np.ptp(basemap.focus_points, axis=0).max()
        curves = [builder.build_curves(estimate, radius) for estimate in located]
    return save_animation(
        lambda figure, theme: OverviewMap(
            figure, theme, input_name, basemap, markers, curves, is_track
        ),
        path,
        **options,
    )


class _MapBuilder:
    """Builds the renderer's inputs from located estimates, reprojected to the map's projection."""

    def __init__(self, estimates: list[Estimate], domain: Domain | None) -> None:
        self._estimates = estimates
        self._domain = domain
        # An unreliable fix may be due to a mistyped position, so it must not set the viewport.
        self._reliable = [estimate for estimate in estimates if not estimate.problems] or estimates
        self._projection = _get_projection(self._reliable[0])
        predecessors = [estimates[0], *estimates[:-1]]
        self.map_estimates = list(map(self._convert_estimate, estimates, predecessors, strict=True))

    def build_basemap(self) -> Basemap:
        """Focus on the reliable estimates, with their stations, paths and typical regions."""
        reliable = [item for item in self.map_estimates if item.is_reliable] or self.map_estimates
        # Each outline starts with the estimate's point.
        outlines = [
            np.vstack([item.point, *(polygon[0] for polygon in item.region)]) for item in reliable
        ]
        sizes = np.array([np.ptp(outline, axis=0).max() for outline in outlines])
        spread = np.ptp([item.point for item in reliable], axis=0).max()
        has_few_regions = len(reliable) <= MAX_LABELLED_ESTIMATES
        max_size = MAX_REGION_SIZE_RATIO * np.median(sizes) if has_few_regions else 0
        must_fit = (sizes <= max_size) | (sizes <= spread / 2) | (sizes == sizes.min())
        required_points = np.vstack(
            [
                self._collect_sensor_positions(self._reliable),
                *(item.segment for item in reliable),
                *(
                    outline if is_required else outline[:1]
                    for outline, is_required in zip(outlines, must_fit, strict=True)
                ),
            ]
        )
        sensor_positions = self._collect_sensor_positions(self._estimates)
        optional_points = np.vstack(
            [sensor_positions, *(item.point for item in self.map_estimates)]
        )
        distances = np.abs(optional_points - required_points.mean(axis=0)).max(axis=1)
        is_nearby = distances < np.ptp(required_points, axis=0).max()
        return Basemap(
            np.vstack([required_points, optional_points[is_nearby]]),
            sensor_positions,
            self._collect_named_stations(),
            _build_georeference(self._projection),
            self._clip_domain if self._domain else None,
        )

    def build_frame_data(self, title: str, basemap: Basemap) -> FrameData:
        """Return one step per estimate, and a frame for each that kept its belief."""
        estimates = self._estimates
        has_crs = self._projection.coordinate_system.crs
        if has_crs and any(estimate.plane is not self._projection for estimate in estimates):
            raise ValueError(
                "an animation needs one local projection, but the tracks are too far apart: "
                "write a .png"
            )
        belief_by_step = {
            step: estimate.belief
            for step, estimate in enumerate(estimates, start=1)
            if estimate.belief
        }

        def get_beliefs(frame_steps: Sequence[int]) -> Iterator[Belief]:
            return (belief_by_step[step] for step in frame_steps)

        steps = [
            Step([(sensor, value) for sensor, value, _ in estimate.measurements])
            for estimate in estimates
        ]
        grid = basemap.build_grid(np.ones(2))
        return FrameData(
            grid, steps, list(belief_by_step), get_beliefs, has_motion=len(steps) > 1, title=title
        )

    def build_curves(self, estimate: Estimate, radius: float) -> MeasurementCurves:
        """Return the estimate's lines of position, within about `radius` of it."""
        position = _project_point(estimate)
        inlier_curves: list[Array] = []
        outlier_curves: list[Array] = []
        flags = _flag_outliers(estimate)
        for measurement, is_outlier in zip(estimate.measurements, flags, strict=True):
            curve = self._reproject(_trace_curve(measurement, position, radius), estimate)
            (outlier_curves if is_outlier else inlier_curves).append(curve)
        return MeasurementCurves(join_curves(inlier_curves), join_curves(outlier_curves))

    def _convert_estimate(self, estimate: Estimate, previous: Estimate) -> MapEstimate:
        def project(points: Array | Sequence[Sequence[float]]) -> Array:
            return self._projection.project(np.array(points)) if len(points) else np.empty((0, 2))

        region = [[project(_simplify_ring(ring)) for ring in rings] for rings in estimate.polygons]
        suspect_positions = np.reshape([record.position for record in estimate.suspects], (-1, 2))
        return MapEstimate(
            project([estimate.point or ()])[0],
            self._reproject(_find_segment(previous, estimate), estimate),
            estimate.animal,
            estimate.name,
            estimate.status,
            not estimate.problems,
            region,
            project([estimate.second[0]] if estimate.second else []),
            _flag_outliers(estimate),
            self._reproject(suspect_positions, estimate),
        )

    def _collect_sensor_positions(self, estimates: Sequence[Estimate]) -> Array:
        positions = []
        for estimate in estimates:
            sensors = (measurement.sensor for measurement in estimate.measurements)
            positions.append(self._reproject(get_sensor_positions(sensors), estimate))
        # The same station has a different rounding error in each fix's projection.
        return np.unique(np.concatenate(positions).round(6), axis=0)

    def _collect_named_stations(self) -> dict[str, Array]:
        last_use_by_key = {
            record.station_key: (record, estimate)
            for estimate in self._estimates
            for record in estimate.readings
            if record.station_name
        }
        return {
            record.station_name: self._reproject(np.array([record.position]), estimate)[0]
            for record, estimate in last_use_by_key.values()
        }

    def _clip_domain(self, viewport: Extent) -> Sequence[Polygon]:
        assert self._domain is not None
        return extract_rings(self._domain.clip(self._projection, viewport))

    def _reproject(self, points: Array, estimate: Estimate) -> Array:
        """Convert points from the estimate's projection to the map's."""
        if estimate.plane is self._projection or not len(points):
            return points
        return self._projection.project(_get_projection(estimate).restore(points))


def _get_projection(estimate: Estimate) -> LocalProjection:
    assert estimate.plane is not None
    return estimate.plane


def _project_point(estimate: Estimate) -> Array:
    """Return the estimate's point in its own projection."""
    return _get_projection(estimate).project(np.array([estimate.point]))[0]


def _find_segment(previous: Estimate, estimate: Estimate) -> Array:
    """Return the waypoints after `previous` that avoid walls, in the estimate's projection."""
    area = estimate.walled_area
    position = _project_point(estimate)
    if area and area.domain and area is previous.walled_area:
        return area.domain.find_path(area.grid, _project_point(previous), position)
    return position[None]


def _flag_outliers(estimate: Estimate) -> list[bool]:
    """Return for each measurement whether all of its records are outliers."""
    return [
        all(record in estimate.outliers for record in measurement.records)
        for measurement in estimate.measurements
    ]


def _simplify_ring(ring: Array) -> Array:
    if len(ring) <= MAX_OUTLINE_VERTICES:
        return ring
    tolerance = np.ptp(ring, axis=0).min() / MAX_OUTLINE_VERTICES**1.5
    return shapely.get_coordinates(shapely.LinearRing(ring).simplify(tolerance))


def _trace_curve(measurement: SensorMeasurement, position: Array, radius: float) -> Array:
    """Return a line of position near `position`: (points, 2), with NaN in gaps."""
    sensor, value, _ = measurement
    if isinstance(sensor, BearingSensor):
        length = (1 + BEARING_OVERSHOOT) * np.hypot(*(position - sensor.at))
        return sensor.at + np.array([[0], [length]]) * compute_unit_vectors(np.array([value]))
    x, y = position
    extent = x - radius, x + radius, y - radius, y + radius
    curve = compute_measurement_curves([(sensor, value)], extent)
    distances = np.hypot(*(curve - position).T)
    # The curve of an outlier is far from the position, so its nearest part is shown.
    min_distance = np.nan_to_num(distances, nan=np.inf).min()
    is_visible = distances <= np.hypot(min_distance, radius)
    return np.where(is_visible[:, None], curve, np.nan)


def _build_georeference(projection: LocalProjection) -> Georeference | None:
    system = projection.coordinate_system
    if system.crs is None:
        return None
    unit = system.crs.axis_info[0].unit_name
    if system.metres_per_unit == 1:
        unit = "m"
    elif "foot" in unit:
        unit = "ft"
    axis_names = f"x ({unit}, {system.crs.name})", f"y ({unit})"
    if system.is_geographic:
        axis_names = "longitude", "latitude"

    def compute_north_bearings(points: Array) -> Array:
        return projection.project_with_north(projection.restore(points))[1]

    return Georeference(
        axis_names, unit, system.is_geographic, projection.restore, compute_north_bearings
    )
