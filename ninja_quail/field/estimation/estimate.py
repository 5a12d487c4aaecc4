"""The summary of a posterior: MAP position, covariance, 95% region, outliers and status.

The region is the highest-density region with probability p = 0.95. The covariance is that of the
posterior truncated to this region, divided by the fraction of a Gaussian's variance that remains
after the same truncation:

    1 + (1 - p) · log(1 - p) / p.

Unlike the full covariance, it does not depend on low-density tails that fill the search area.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from ..._utils.arrays import Array, Pair
from ...belief import Belief
from ...densities import PointMassDensity, Region
from ...densities.queries import Raster, interpolate_mode
from ..geometry.domain import PolygonRings
from ..geometry.projection import LocalProjection
from ..readers.rows import MeasurementRecord
from .noise import MeasurementModel, SensorMeasurement, expand_repeats
from .search_area import FIX_PAIRS_PER_BEARING, SearchArea, intersect_bearings

REGION_PROBABILITY = 0.95
#: Longer results keep at most this many beliefs, evenly spaced.
MAX_STORED_BELIEFS = 200
#: Pixels per side for tracing the region's outline, and at most for labelling its components.
OUTLINE_RASTER_SIZE = 400
MAX_LABEL_RASTER_SIZE = 160
#: A component is a peak if it has this probability, or this fraction of the maximum density.
MIN_PEAK_PROBABILITY = 0.02
MIN_PEAK_DENSITY_RATIO = 0.3
#: Peaks are separate if the density between them falls below this fraction of the maximum.
MAX_SADDLE_DENSITY_RATIO = 0.02
#: In standard deviations: a position on the domain's boundary is moved about this far inside.
BOUNDARY_MARGIN_SIGMAS = 0.05

#: The report's advice for each problem that a status can contain.
STATUS_ADVICE = {
    "too_few_readings": "they cannot determine a position. Add a reading from another station",
    "diverging": "no two bearings cross. Look for a reversed one, or take them from further apart",
    "conflicting": "too few readings agree. Check the suspect lines, and the size of sigma",
    "overruled": "the adjacent epochs outweigh all its readings. Check them; if they are right, "
    "give --outliers 0, or a larger --step-sigma",
    "several_peaks": "another position fits too: see the second_ columns. Add a reading or, if "
    "none can be an outlier, give --outliers 0",
    "cut_by_search_area": "the readings point beyond it, or do not bound the distance. Give a "
    "--max-range that is right, or add a reading from another station",
    "out_of_range": "no position is within --max-range of all stations. Check their coordinates",
    "outside_area": "the readings point outside --area. Check them, and its border",
    "too_wide": "no local projection covers these readings. Check the positions, and --crs",
    "no_readings": "all its rows were skipped. Correct the lines listed above",
    "unresolved": "the filter could not follow these readings exactly. Check them, and sigma",
}


@dataclass
class Estimate:
    """The result for one fix, or for one epoch of a track.

    `point`, `second` and `polygons` are in the file's coordinates. All other positions and lengths
    are in the local projection `plane`. Without a position, optional attributes are None.

    Attributes
    ----------
    ids : dict of str to str
        The headers and texts that identify the fix; for an epoch, also "time".
    problems : list of str
        The parts of `status`. It is empty if the estimate is reliable.
    readings : sequence of MeasurementRecord
        The measurements that were used, with repeats listed individually.
    point : (float, float) or None
        The most probable position, as (x, y) or (longitude, latitude).
    cov : ndarray of shape (2, 2), or None
        The covariance within the 95% region, scaled to be exact for a Gaussian.
    area95 : float or None
        The area of the 95% region.
    polygons : list of list of ndarray
        The outline of that region. Each polygon is its exterior ring, (vertices, 2), then holes.
    suspects : sequence of MeasurementRecord
        The `readings` that are flagged as outliers, in file order.
    second : ((float, float), float) or None
        The position and probability of a second peak.
    chance_moving : float or None
        For a track with two behaviours, the probability of "moving" in the step to this epoch.
    error : float or None
        The distance to the true position, if the file gives one.
    inside95 : bool or None
        Whether `polygons` contain that true position.
    measurements : sequence of SensorMeasurement
        The sensors and values that the filter was given, after averaging repeats.
    outliers : sequence of MeasurementRecord
        The records of `measurements` that are flagged as outliers.
    plane : LocalProjection or None
        The local projection. `plane.restore(points)` converts to the file's coordinates.
    walled_area : SearchArea or None
        The search area of a track that is confined to `area`.
    belief : Belief or None
        The posterior. Of more than 200 estimates, at most 200, evenly spaced, keep it.
    animal : str
        The animal's id, or "".
    """

    ids: dict[str, str]
    problems: list[str]
    readings: Sequence[MeasurementRecord] = ()
    point: Pair | None = None
    cov: Array | None = None
    area95: float | None = None
    polygons: list[PolygonRings] = field(default_factory=list)
    suspects: Sequence[MeasurementRecord] = ()
    second: tuple[Pair, float] | None = None
    chance_moving: float | None = None
    error: float | None = None
    inside95: bool | None = None
    measurements: Sequence[SensorMeasurement] = ()
    outliers: Sequence[MeasurementRecord] = ()
    plane: LocalProjection | None = None
    walled_area: SearchArea | None = None
    belief: Belief | None = None
    animal: str = ""

    @property
    def status(self) -> str:
        """The `problems` joined by "+", or "ok"."""
        return "+".join(self.problems) or "ok"

    @property
    def name(self) -> str:
        """The texts of `ids` joined by spaces, as the keyword `fix` accepts them."""
        return " ".join(self.ids.values())

    @property
    def sd(self) -> Pair | None:
        """The standard deviations along x and y, from `cov`."""
        return None if self.cov is None else (math.sqrt(self.cov[0, 0]), math.sqrt(self.cov[1, 1]))

    @property
    def earliest_record(self) -> MeasurementRecord | None:
        """The earliest of the `readings` that have a time. It gives the time of the fix."""
        timed_records = [record for record in self.readings if record.timestamp]
        return min(timed_records, key=lambda record: record.time, default=None)


class MeasurementSet(NamedTuple):
    """The filter's input for one fix or epoch: in projected coordinates, with repeats averaged."""

    projection: LocalProjection
    area: SearchArea
    records: Sequence[MeasurementRecord]
    measurements: Sequence[SensorMeasurement]

    @property
    def true_position(self) -> Pair | None:
        return next((record.true_position for record in self.records if record.true_position), None)


class PosteriorPeak(NamedTuple):
    position: Array
    probability: float


def summarize_posterior(
    ids: dict[str, str],
    inputs: MeasurementSet,
    model: MeasurementModel,
    belief: Belief,
    displaced_belief: Belief | None = None,
) -> Estimate:
    """Return the estimate for `belief`. Its region comes from `displaced_belief`, if given."""
    region = belief.region(REGION_PROBABILITY)
    peaks = _find_peaks(belief.point_mass, region)
    problems = _diagnose_posterior(belief, region, inputs.area, has_second_peak=len(peaks) > 1)
    if displaced_belief is not None:
        belief = displaced_belief
        region = belief.region(REGION_PROBABILITY)
    polygons = trace_region(belief.point_mass, region)
    cov = _compute_truncated_covariance(belief.point_mass, region)
    min_sigma = cov.diagonal().min() ** 0.5 or 1
    area95 = region.area
    if domain := inputs.area.domain:  # cells extend slightly over its boundary
        margin = BOUNDARY_MARGIN_SIGMAS * min_sigma
        peaks = [
            peak._replace(position=domain.move_inside(peak.position, margin)) for peak in peaks
        ]
        polygons, inside_fraction = domain.clip_polygons(polygons)
        area95 *= inside_fraction

    projection, true_position = inputs.projection, inputs.true_position
    # Positions are rounded to about a thousandth of sigma. A degree is about 1e5 metres.
    decimals = max(3 - math.floor(math.log10(min_sigma)), 0)
    decimals += 5 * projection.coordinate_system.is_geographic

    def restore_and_round(position: Array) -> Pair:
        x, y = np.round(projection.restore(position[None])[0], decimals).tolist()
        return x, y

    position = peaks[0].position
    second = None
    if len(peaks) > 1:
        second = restore_and_round(peaks[1].position), peaks[1].probability
    outliers = model.find_outliers(inputs.measurements, position)
    rejected = [repeat for record in inputs.records for repeat in record.rejected_repeats]
    return Estimate(
        ids,
        problems,
        expand_repeats(inputs.records) + rejected,
        point=restore_and_round(position),
        cov=cov,
        area95=area95,
        polygons=[[projection.restore(ring) for ring in polygon] for polygon in polygons],
        suspects=sorted(expand_repeats(outliers) + rejected, key=lambda record: record.line),
        second=second,
        chance_moving=belief.behaviours.get("moving"),
        error=None if true_position is None else math.dist(position, true_position),
        inside95=None if true_position is None else contains_point(polygons, true_position),
        measurements=inputs.measurements,
        outliers=outliers,
        plane=projection,
        walled_area=inputs.area if inputs.area.has_walls else None,
        belief=belief,
    )


def trace_region(density: PointMassDensity, region: Region) -> list[PolygonRings]:
    """Return the outline of the 95% region, as it is exported."""
    return Raster(density, region.bounds, OUTLINE_RASTER_SIZE).trace_polygons()


def contains_point(polygons: Sequence[PolygonRings], point: Pair) -> bool:
    """Test a point by the even-odd rule."""
    rings = (ring for polygon in polygons for ring in polygon)
    return bool(sum(shapely.contains_xy(shapely.polygons(ring), *point) for ring in rings) % 2)


def diagnose_measurements(
    records: Sequence[MeasurementRecord], outliers: Sequence[MeasurementRecord]
) -> list[str]:
    """Return the problem, if any, that prevents the records of a fix from determining it."""
    if count_constraints(records) < 2:
        return ["too_few_readings"]
    if all(record.kind == "bearing" for record in records):
        intersections, _, _ = intersect_bearings(records, FIX_PAIRS_PER_BEARING)
        if not len(intersections):
            return ["diverging"]
    inliers = [record for record in records if record not in outliers]
    # Any two lines of position intersect, so next to outliers, two inliers prove nothing.
    if outliers and (count_constraints(inliers) < 3 or len(inliers) <= len(outliers)):
        return ["conflicting"]
    return []


def count_constraints(records: Sequence[MeasurementRecord]) -> int:
    """Count the distinct lines of position. A position gives two; n arrival times give n - 1."""
    kinds = [kind for kind, _ in {(record.kind, record.position) for record in records}]
    return len(kinds) + kinds.count("position") - ("arrival" in kinds)


def is_region_truncated(belief: Belief, region: Region, area: SearchArea) -> bool:
    """Return whether the region reaches the boundary of the search area."""
    density = belief.point_mass
    is_boundary = area.compute_clearance(density.x, density.y[:, None]) < density.max_cell_side
    return bool((is_boundary & (density.density >= region.threshold)).any())


def _diagnose_posterior(
    belief: Belief, region: Region, area: SearchArea, has_second_peak: bool
) -> list[str]:
    """Return the problems that the shape of the posterior shows."""
    # --max-range is prior knowledge, so it may legitimately truncate the region.
    if area.is_user_bound:
        is_truncated = _is_mode_on_boundary(belief, area)
    else:
        is_truncated = is_region_truncated(belief, region, area)
    conditions = {
        "several_peaks": has_second_peak,
        "cut_by_search_area": is_truncated,
        "unresolved": not belief.resolved,
    }
    return [problem for problem, is_present in conditions.items() if is_present]


def _is_mode_on_boundary(belief: Belief, area: SearchArea) -> bool:
    density = belief.point_mass
    cell_side = np.broadcast_to(density.max_cell_side, density.mass.shape)[density.mode_index]
    return bool(area.compute_clearance(*belief.mode) < cell_side)


def _find_peaks(density: PointMassDensity, region: Region) -> list[PosteriorPeak]:
    """Return the best peak, and the second if there is one.

    Of two peaks with a similar density, the one with more probability is the best.
    """
    # Two sharp peaks may be connected by low ridges, along which one measurement is an outlier.
    threshold = max(MAX_SADDLE_DENSITY_RATIO * density.density.max(), region.threshold)
    peaks = _rank_components(density, threshold, region.mass)
    if len(peaks) == 1 and threshold > region.threshold:
        return _rank_components(density, region.threshold, region.mass)
    return peaks


def _rank_components(
    density: PointMassDensity, threshold: float, total_mass: float
) -> list[PosteriorPeak]:
    """Return the two best connected components above a density, with their mass / `total_mass`."""
    is_above = density.density >= threshold
    bounds = density.compute_bounds(is_above)
    low, high = np.reshape(bounds, (2, 2)).T
    min_cell_sides = [float(sides.min()) for sides in density.cell_sides]
    cell_counts = np.rint((high - low) / min_cell_sides)
    pixel_counts = np.clip(cell_counts, 1, MAX_LABEL_RASTER_SIZE).astype(int)
    raster_shape = pixel_counts[1], pixel_counts[0]
    pixels = density.with_mass(density.mass * is_above).rasterize(bounds, raster_shape)
    pixel_labels, label_count = ndimage.label(pixels > 0, np.ones((3, 3)))
    if label_count == 1:
        return [PosteriorPeak(interpolate_mode(density), 1.0)]

    axes = zip((density.x, density.y), low, high, pixel_counts, strict=True)
    columns, rows = (
        np.clip((centres - start) / (stop - start) * count, 0, count - 1).astype(int)
        for centres, start, stop, count in axes
    )
    cell_labels = pixel_labels[rows[:, None], columns] * is_above
    labels = np.arange(1, label_count + 1)
    masses = np.bincount(cell_labels.ravel(), density.mass.ravel(), label_count + 1)[1:]
    probabilities = masses / total_mass
    peak_densities = ndimage.maximum(density.density, cell_labels, labels)
    is_high = peak_densities > MIN_PEAK_DENSITY_RATIO * density.density.max()
    ranking = [
        index
        for index in np.lexsort((probabilities, is_high))[::-1]
        if is_high[index] or probabilities[index] > MIN_PEAK_PROBABILITY
    ]
    return [
        PosteriorPeak(
            interpolate_mode(density.with_mass(density.mass * (cell_labels == labels[index]))),
            float(probabilities[index]),
        )
        for index in ranking[:2]
    ]


def _compute_truncated_covariance(density: PointMassDensity, region: Region) -> Array:
    mass = density.mass * (density.density >= region.threshold)
    tail = 1 - REGION_PROBABILITY
    retained_variance = 1 + tail * math.log(tail) / REGION_PROBABILITY
    return density.with_mass(mass / mass.sum()).cov / retained_variance
