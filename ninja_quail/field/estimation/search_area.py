"""The search area: the support of the uniform prior, and the grid that the filter starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import shapely

from ..._utils.arrays import Array
from ...densities.quadrature import IndicatorPrior
from ...grid import Extent, Grid
from ..geometry.domain import (
    ClippedDomain,
    Domain,
    compute_cell_size,
    extract_polygons,
    repair_polygons,
)
from ..geometry.projection import LocalProjection, compute_unit_vectors
from ..readers.dataset import stack_positions
from ..readers.rows import MeasurementRecord
from .noise import MeasurementModel

#: Along the longer side. The filter refines the cells as needed.
GRID_CELL_COUNT = 64
#: The default area extends beyond the stations by this multiple of their spread.
PADDING_PER_SPREAD = 3
#: For a single bearing, which has no length scale.
FALLBACK_PADDING = 1000.0
#: Two bearings indicate a position if they intersect at an angle of more than this many sigmas.
MIN_INTERSECTION_SIGMAS = 2
#: The area extends beyond such an intersection by this fraction of its distance, and beyond the
#: positions of a track by this fraction of their spread.
PADDING_FRACTION = 0.5
#: Each bearing is intersected with this many following ones.
FIX_PAIRS_PER_BEARING = 40
TRACK_PAIRS_PER_BEARING = 3
#: A track's box is scaled by this factor, up to `MAX_TRACK_EXPANSIONS` times, if that connects
#: parts of the domain that are within `CORE_MARGIN_FRACTION` of its width from the measurements.
TRACK_EXPANSION_FACTOR = 2
MAX_TRACK_EXPANSIONS = 7
CORE_MARGIN_FRACTION = 0.02


@dataclass(frozen=True)
class SearchArea:
    """The intersection of a box, a disc of `max_range` around each station, and the domain.

    Attributes
    ----------
    is_user_bound : whether --max-range sets the boundary, which is then prior knowledge
    stations : the centres of the discs, (count, 2)
    has_walls : whether the domain is represented by wall cells, as a track needs, or by the prior
    """

    extent: Extent
    is_user_bound: bool = False
    stations: Array = field(default_factory=lambda: np.empty((0, 2)))
    max_range: float = np.inf
    domain: ClippedDomain | None = None
    has_walls: bool = False

    @classmethod
    def from_corners(cls, low: Array, high: Array, is_user_bound: bool = False) -> SearchArea:
        return cls((low[0], high[0], low[1], high[1]), is_user_bound)

    @cached_property
    def grid(self) -> Grid:
        if self.domain and self.has_walls:
            return self.domain.build_walled_grid()
        extent = self.domain.extent if self.domain else self.extent
        return Grid(extent[:2], extent[2:], compute_cell_size(extent, GRID_CELL_COUNT))

    @property
    def prior(self) -> IndicatorPrior | None:
        """None if the prior is uniform over the grid."""
        if self.domain and not self.has_walls:
            return IndicatorPrior(self.domain.contains, self.domain.find_boundary_cells)
        return IndicatorPrior(self.contains) if len(self.stations) else None

    @property
    def size(self) -> Array:
        """The width and height of the box."""
        return np.ptp(np.reshape(self.extent, (2, 2)), axis=1)

    def scale_box(self, factor: float) -> SearchArea:
        """Return only the box, scaled about its centre."""
        low, high = np.reshape(self.extent, (2, 2)).T
        padding = (high - low) * (factor - 1) / 2
        return SearchArea.from_corners(low - padding, high + padding)

    def intersect_domain(
        self, domain: Domain | None, projection: LocalProjection
    ) -> SearchArea | None:
        """Return the area restricted to `domain`, or None if that is empty."""
        if domain is None:
            return self
        geometry = domain.clip(projection, self.extent)
        for station in self.stations:
            disc = shapely.Point(station).buffer(self.max_range, quad_segs=64)
            geometry = repair_polygons(geometry & disc)
        return replace(self, domain=ClippedDomain(geometry)) if geometry.area else None

    def compute_clearance(self, x: Array, y: Array) -> Array:
        """Return the distance to the boundary of the box and the discs; negative outside."""
        left, right, bottom, top = self.extent
        clearance_x = np.minimum(x - left, right - x)
        clearance_y = np.minimum(y - bottom, top - y)
        clearance = np.minimum(clearance_x, clearance_y)
        for station_x, station_y in self.stations:
            distance = np.sqrt((x - station_x) ** 2 + (y - station_y) ** 2)
            clearance = np.minimum(clearance, self.max_range - distance)
        return clearance

    def contains(self, x: Array, y: Array) -> Array:
        return self.domain.contains(x, y) if self.domain else self.compute_clearance(x, y) >= 0


def build_fix_search_area(
    records: Sequence[MeasurementRecord], model: MeasurementModel
) -> SearchArea | None:
    """Return the area without the domain; None if no point is in --max-range of all stations."""
    stations = _collect_station_positions(records)
    max_range = model.settings.max_range
    if max_range is None or not len(stations):
        return _build_default_area(records, model, FIX_PAIRS_PER_BEARING, min_padding=0)
    low, high = stations.max(axis=0) - max_range, stations.min(axis=0) + max_range
    if not (low < high).all():
        return None
    box = SearchArea.from_corners(low, high, is_user_bound=True)
    area = replace(box, stations=stations, max_range=max_range)
    return area if area.grid.tabulate("area", area.contains).any() else None


def build_track_search_area(
    records: Sequence[MeasurementRecord], projection: LocalProjection, model: MeasurementModel
) -> SearchArea:
    """Return the area for time-ordered records, with the domain as walls."""
    box = _build_track_box(records, model)
    if model.domain is None:
        return box
    # A path around an obstacle may lead far from all measurements, and must be in the box too.
    envelope = shapely.multipoints(stack_positions(records)).envelope
    core = envelope.buffer(CORE_MARGIN_FRACTION * box.size.max())
    factors = (TRACK_EXPANSION_FACTOR**count for count in range(1, MAX_TRACK_EXPANSIONS + 1))
    boxes = [box, *map(box.scale_box, factors)]
    intersections = (candidate.intersect_domain(model.domain, projection) for candidate in boxes)
    areas = [area for area in intersections if area]
    if not areas:
        raise ValueError(f"the track that starts on line {records[0].line} is far outside --area")

    def count_core_polygons(area: SearchArea) -> int:
        assert area.domain is not None
        return sum(polygon.intersects(core) for polygon in extract_polygons(area.domain.geometry))

    return replace(min(areas, key=count_core_polygons), has_walls=True)


def intersect_bearings(
    bearings: Sequence[MeasurementRecord], pairs_per_bearing: int
) -> tuple[Array, Array, Array]:
    """Intersect each bearing's ray with those of the following `pairs_per_bearing` bearings.

    Returns the intersections, (count, 2), their distances from the further station, and the
    angles between the rays in degrees.
    """
    stations = np.reshape([record.position for record in bearings], (-1, 2))
    directions = compute_unit_vectors(np.array([record.value for record in bearings]))
    first = np.repeat(np.arange(len(stations)), pairs_per_bearing)
    second = first + 1 + np.tile(np.arange(pairs_per_bearing), len(stations))
    is_pair = second < len(stations)
    first, second = first[is_pair], second[is_pair]
    first_directions, second_directions = directions[first], directions[second]
    baselines = stations[second] - stations[first]
    sines = _cross(first_directions, second_directions)
    numerators = [_cross(baselines, second_directions), _cross(baselines, first_directions)]
    with np.errstate(divide="ignore", invalid="ignore"):
        distances = np.array(numerators) / sines  # along the first and the second ray
    intersects = (np.abs(sines) > 1e-12) & (distances >= 0).all(axis=0) & baselines.any(axis=1)
    cosines = np.clip((first_directions * second_directions).sum(axis=1), -1, 1)
    radians = np.arccos(cosines)
    offsets = first_directions[intersects] * distances[0, intersects, None]
    points = stations[first][intersects] + offsets
    return points, distances[:, intersects].max(axis=0), np.degrees(radians)[intersects]


def compute_measurement_radius(
    records: Sequence[MeasurementRecord], model: MeasurementModel
) -> float:
    """Return a radius that covers what the ranges, RSSI and positions imply; 0 without any."""
    radii = [
        2 * record.value + 10 * model.compute_sigma(record)
        for record in records
        if record.kind in ("range", "position")
    ]
    radii += [
        2 * model.path_loss.estimate_distance(record) for record in records if record.kind == "rssi"
    ]
    return min(max(radii), 10 * float(np.median(radii))) if radii else 0.0


def _build_track_box(records: Sequence[MeasurementRecord], model: MeasurementModel) -> SearchArea:
    positions = stack_positions(records)
    max_range = model.settings.max_range
    if max_range is None or not len(_collect_station_positions(records)):
        # Between two epochs, the target may move beyond both positions.
        min_padding = PADDING_FRACTION * np.ptp(positions, axis=0).max()
        return _build_default_area(records, model, TRACK_PAIRS_PER_BEARING, min_padding)
    low, high = positions.min(axis=0) - max_range, positions.max(axis=0) + max_range
    return SearchArea.from_corners(low, high, is_user_bound=True)


def _build_default_area(
    records: Sequence[MeasurementRecord],
    model: MeasurementModel,
    pairs_per_bearing: int,
    min_padding: float,
) -> SearchArea:
    """Return a padded box around the stations, the measured ranges and bearing intersections."""
    positions = stack_positions(records)
    stations = _collect_station_positions(records)
    spread = np.hypot(*np.ptp(stations, axis=0)) if len(stations) else 0
    radius = compute_measurement_radius(records, model)
    padding = max(PADDING_PER_SPREAD * spread, radius, min_padding) or FALLBACK_PADDING
    corners = [positions - padding, positions + padding]
    if bearings := [record for record in records if record.kind == "bearing"]:
        points, distances, angles = intersect_bearings(bearings, pairs_per_bearing)
        is_significant = angles > MIN_INTERSECTION_SIGMAS * min(map(model.compute_sigma, bearings))
        margins = PADDING_FRACTION * distances[is_significant, None]
        corners += [points[is_significant] - margins, points[is_significant] + margins]
    all_corners = np.vstack(corners)
    return SearchArea.from_corners(all_corners.min(axis=0), all_corners.max(axis=0))


def _collect_station_positions(records: Sequence[MeasurementRecord]) -> Array:
    """Return the distinct station positions, (count, 2)."""
    positions = {record.position for record in records if record.kind != "position"}
    return np.reshape(sorted(positions), (-1, 2))


def _cross(left: Array, right: Array) -> Array:
    return left[:, 0] * right[:, 1] - left[:, 1] * right[:, 0]
