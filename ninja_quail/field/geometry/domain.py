"""The domain: the GeoJSON polygons of --area, outside which the target cannot be.

`Domain` is the whole geometry. `ClippedDomain` is its part within one search area, in one local
projection. For a fix, its indicator function is the prior. For a track, it is rasterized into wall
cells, conservatively, so that no barrier is too thin to block the motion model.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import shapely
from scipy import ndimage

from ..._utils.arrays import Array
from ..._utils.output import FilePath
from ...belief import Belief
from ...densities.grids import MIN_CELLS_PER_AXIS
from ...densities.quadrature import average_over_cells
from ...grid import Extent, Grid
from ...planning.navigation import PathPlanner
from .projection import CoordinateSystem, LocalProjection, parse_crs

MAX_FILE_BYTES = 50_000_000
MAX_VERTICES = 1_000_000
#: From the measurements. One projection cannot represent a domain that extends further.
MAX_RADIUS_METRES = 10_000_000
#: Within this distance of a projection's centre, +y is true north to a fraction of a degree.
MAX_REUSE_DISTANCE_METRES = 10_000
#: Bounds the ratio of a length in two projections, within `MAX_RADIUS_METRES`.
MAX_SCALE_DISTORTION = 1.6
#: A straight edge is curved in the projection, so it is densified to segments of about 1 km.
SEGMENT_DEGREES = 0.01
SEGMENT_LENGTH = 1000
#: A domain is implausible if its distance from the measurements exceeds both its size and their
#: spread by this factor, or if their spread exceeds its size by this factor.
MAX_SIZE_RATIO = 100
MAX_LONGITUDE = 360
MAX_LATITUDE = 90

#: Cells along the longer side of a wall grid. The first count is used that loses at most
#: `MAX_LOST_FRACTION` of the domain's area, inside wall cells or disconnected by them.
WALL_GRID_CELL_COUNTS = 64, 128, 256
MAX_LOST_FRACTION = 0.02
#: In cells. Finer detail of the boundary does not change the walls.
SIMPLIFY_TOLERANCE = 0.02
#: In cells: the thickness of the box that represents the face between two cells.
FACE_THICKNESS = 1e-9
#: A belief is restricted to the domain with this many quadrature nodes per cell. Cells with less
#: than `MIN_RELATIVE_MASS` times the largest mass are dropped.
QUADRATURE_NODES = 8
MIN_RELATIVE_MASS = 1e-6

#: The exterior ring, (vertices, 2), followed by the holes.
type PolygonRings = list[Array]


class Domain:
    """The polygons of --area, in a `projection` that is centred among the measurements."""

    def __init__(self, geometry: shapely.Geometry, projection: LocalProjection) -> None:
        self.geometry = geometry
        self.projection = projection

    def clip(self, projection: LocalProjection, extent: Extent) -> shapely.Geometry:
        """Return the part within `extent`, reprojected to `projection`. It may be empty."""
        left, right, bottom, top = extent
        geometry = self.geometry
        if projection.coordinate_system.crs is not None and projection is not self.projection:
            x, y = self.projection.project(projection.centre[None])[0]
            radius = MAX_SCALE_DISTORTION * np.hypot(max(-left, right), max(-bottom, top))
            nearby = shapely.clip_by_rect(geometry, x - radius, y - radius, x + radius, y + radius)
            nearby = shapely.segmentize(nearby, radius / 50)
            reprojected = shapely.transform(
                nearby, lambda vertices: projection.project(self.projection.restore(vertices))
            )
            geometry = repair_polygons(reprojected)
        if shapely.box(left, bottom, right, top).contains(geometry.envelope):
            return geometry
        return repair_polygons(shapely.clip_by_rect(geometry, left, bottom, right, top))

    def choose_projection(self, candidate: LocalProjection) -> LocalProjection:
        """Prefer the domain's projection if it is close, to avoid reprojecting every vertex."""
        distance = self.projection.compute_centre_distance(candidate)
        return self.projection if distance < MAX_REUSE_DISTANCE_METRES else candidate


class ClippedDomain:
    """The non-empty part of the domain within a search area, in projected coordinates."""

    def __init__(self, geometry: shapely.Geometry) -> None:
        self.geometry = geometry
        shapely.prepare(geometry)

    @property
    def extent(self) -> Extent:
        left, bottom, right, top = self.geometry.bounds
        return left, right, bottom, top

    @property
    def polygon_count(self) -> int:
        return len(extract_polygons(self.geometry))

    def contains(self, x: Array, y: Array) -> Array:
        return shapely.intersects_xy(self.geometry, x, y)

    def find_boundary_cells(self, x: Array, y: Array, width: Array, height: Array) -> Array:
        """Return whether the boundary intersects each cell, given by its centre and size."""
        return shapely.intersects(self._boundary, _build_boxes(x, y, width, height))

    def move_inside(self, position: Array, margin: float) -> Array:
        """Return `position` if it is inside by `margin`, else a point just inside the boundary."""
        point = shapely.Point(position)
        if self.geometry.contains(point.buffer(margin)):
            return position
        nearest_point = shapely.get_point(shapely.shortest_line(self.geometry, point), 0)
        neighbourhood = self.geometry & nearest_point.buffer(2 * margin)
        return shapely.get_coordinates(neighbourhood.representative_point())[0]

    def clip_polygons(self, polygons: Sequence[PolygonRings]) -> tuple[list[PolygonRings], float]:
        """Clip polygons to the domain. Also return the fraction of their area that is left."""
        region = repair_polygons(shapely.MultiPolygon([(ring, holes) for ring, *holes in polygons]))
        clipped = region if self.geometry.contains(region) else region & self.geometry
        return extract_rings(clipped), clipped.area / region.area

    def find_path(self, walled_grid: Grid, start: Array, goal: Array) -> Array:
        """Return the waypoints after `start`, (count, 2), of a short path around the walls."""
        waypoints = [start]
        for _ in range(sum(walled_grid.shape)):
            if self.geometry.covers(shapely.LineString([waypoints[-1], goal])):
                break
            path = PathPlanner(walled_grid, waypoints[-1]).find_path(goal)
            if len(path) <= 2:
                break
            waypoints.append(path[1])
        return np.array([*waypoints[1:], goal])

    def build_walled_grid(self) -> Grid:
        """Return a grid over the domain, whose walls block every path across its exterior."""
        extent = self.extent
        candidates = []
        for cell_count in WALL_GRID_CELL_COUNTS:
            cell = compute_cell_size(extent, cell_count)
            grid = Grid(extent[:2], extent[2:], cell)
            simplified = ClippedDomain(self.geometry.simplify(SIMPLIFY_TOLERANCE * cell.min()))
            walls, lost_fraction = _rasterize_walls(simplified, grid)
            if not walls.all():
                candidates.append((lost_fraction, Grid(grid.x, grid.y, cell, walls)))
            if lost_fraction <= MAX_LOST_FRACTION:
                break
        if not candidates:
            raise ValueError(
                f"--area leaves no open cell on a track's grid of {WALL_GRID_CELL_COUNTS[-1]} "
                "cells per side: simplify its polygons"
            )
        return min(candidates, key=lambda candidate: candidate[0])[1]

    def restrict_belief(self, belief: Belief) -> tuple[Belief, float]:
        """Condition a belief on the domain, which open boundary cells cover only in part.

        Also returns the probability of the domain. If it is 0, the belief is unchanged.
        """
        density = belief.point_mass
        indices = np.flatnonzero(density.mass > MIN_RELATIVE_MASS * density.mass.max())
        centres, sizes = density.get_cell_geometry(indices)
        inside_fractions = average_over_cells(
            lambda x, y: 1.0 * self.contains(x, y), centres.T, sizes.T, QUADRATURE_NODES
        )[0]
        mass = np.zeros(density.mass.shape)
        mass.flat[indices] = density.mass.take(indices) * inside_fractions
        if not mass.any():
            return belief, 0.0
        restricted = density.with_mass(mass / mass.sum())
        probability = float(mass.sum())
        return Belief(belief.grid, restricted, belief.resolved, belief.behaviours), probability

    @cached_property
    def _boundary(self) -> shapely.Geometry:
        boundary = self.geometry.boundary
        shapely.prepare(boundary)
        return boundary


def read_domain(path: FilePath, projection: LocalProjection, positions: Array) -> Domain:
    """Read a GeoJSON file. `positions`, (count, 2), are the measurements', in their file's CRS."""
    system = projection.coordinate_system
    try:
        polygons, declared_crs = _read_geojson(Path(path).expanduser())
        projected = [
            repair_polygons(_project_polygon(polygon, declared_crs, projection))
            for polygon in polygons
        ]
        geometry = repair_polygons(shapely.union_all(projected))
        if geometry.is_empty:
            raise ValueError("the file contains no Polygon or MultiPolygon with a nonzero area")
        if system.crs is not None:  # closes the seam of a polygon that is split at the date line
            geometry = geometry.buffer(1e-8 * np.ptp(geometry.bounds), join_style="bevel")
        _validate_size_and_distance(geometry, projection.project(positions), system)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return Domain(geometry, projection)


def extract_polygons(geometry: shapely.Geometry) -> list[shapely.Polygon]:
    """Return the polygons, without the lines and points that clipping may leave."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, shapely.Polygon) and part.area > 0]


def extract_rings(geometry: shapely.Geometry) -> list[PolygonRings]:
    polygons = map(shapely.get_rings, extract_polygons(geometry))
    return [list(map(shapely.get_coordinates, rings)) for rings in polygons]


def repair_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return a MultiPolygon without self-intersections."""
    return shapely.MultiPolygon(extract_polygons(shapely.make_valid(geometry)))


def compute_cell_size(extent: Extent, cell_count: int) -> Array:
    """Return the size, (2,), for `cell_count` cells on the longer side and enough on the other."""
    sides = np.ptp(np.reshape(extent, (2, 2)), axis=1)
    return np.minimum(sides.max() / cell_count, sides / MIN_CELLS_PER_AXIS)


def _read_geojson(path: Path) -> tuple[list[shapely.Geometry], pyproj.CRS | None]:
    """Return the polygons, and the CRS of the legacy "crs" member that GIS programs still write."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(
            f"the file exceeds the limit of {MAX_FILE_BYTES // 10**6} MB: simplify its polygons"
        )
    advice = "Export it from your GIS as GeoJSON"
    try:
        document = json.loads(path.read_bytes())
        nodes = _iter_polygon_nodes(document)
        polygons = [shapely.force_2d(shapely.geometry.shape(node)) for node in nodes]
        crs_name = (document.get("crs") or {}).get("properties", {}).get("name")
    except json.JSONDecodeError as error:
        raise ValueError(
            f"the file is not GeoJSON: invalid JSON on line {error.lineno}. {advice}"
        ) from None
    except ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError:
        raise ValueError(
            f"the file is not GeoJSON: a type or a coordinate is missing. {advice}"
        ) from None
    vertex_count = shapely.get_num_coordinates(polygons).sum()
    if vertex_count > MAX_VERTICES:
        raise ValueError(
            f"the polygons have {vertex_count:,} vertices, over the limit of {MAX_VERTICES:,}: "
            "simplify them"
        )
    if not np.isfinite(shapely.get_coordinates(polygons)).all():
        raise ValueError("vertex coordinates must be finite, got NaN or infinity")
    return polygons, parse_crs(crs_name) if crs_name else None


def _iter_polygon_nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if node["type"] in ("Polygon", "MultiPolygon"):
        yield node
    for child in [*node.get("features", []), *node.get("geometries", []), node.get("geometry")]:
        if child:
            yield from _iter_polygon_nodes(child)


def _project_polygon(
    polygon: shapely.Geometry, source_crs: pyproj.CRS | None, projection: LocalProjection
) -> shapely.Geometry:
    """Project a polygon whose file declares `source_crs`, or None.

    The default is WGS 84, as in GeoJSON. If the values are too large for degrees, or the dataset
    has no CRS, the polygon is taken to be in the dataset's coordinates.
    """
    system = projection.coordinate_system
    if system.crs is None:
        return polygon
    if source_crs is None:
        max_x, max_y = np.abs(shapely.get_coordinates(polygon)).max(axis=0, initial=0)
        is_in_degrees = max_x <= MAX_LONGITUDE and max_y <= MAX_LATITUDE
        source_crs = pyproj.CRS("EPSG:4326") if is_in_degrees else system.crs
    transformer = pyproj.Transformer.from_crs(source_crs, system.crs, always_xy=True)

    def project_vertices(vertices: Array) -> Array:
        projected = projection.project(np.column_stack(transformer.transform(*vertices.T)))
        if not (np.hypot(*projected.T) * system.metres_per_unit <= MAX_RADIUS_METRES).all():
            raise ValueError(
                f"a polygon extends over {MAX_RADIUS_METRES // 1000:,} km from the measurements: "
                "clip it, and check that its coordinates are (longitude, latitude)"
            )
        return projected

    shapely.transform(polygon, project_vertices)  # rejects a huge polygon before it is densified
    segment_length = SEGMENT_DEGREES if source_crs.is_geographic else SEGMENT_LENGTH
    return shapely.transform(shapely.segmentize(polygon, segment_length), project_vertices)


def _validate_size_and_distance(
    geometry: shapely.Geometry, positions: Array, system: CoordinateSystem
) -> None:
    """Reject a domain that is evidently not in the coordinates of the measurements."""
    spread = np.ptp(positions, axis=0).max()
    size = np.ptp(np.reshape(geometry.bounds, (2, 2)), axis=0).max()
    distance = geometry.distance(shapely.multipoints(positions).envelope)
    is_too_small = system.crs is None and MAX_SIZE_RATIO * size < spread
    if is_too_small or distance > MAX_SIZE_RATIO * max(spread, size):
        advice = "check that its coordinates are (longitude, latitude)"
        if system.crs is None:
            advice = "if it is in degrees, give the --crs of the measurements' x and y"
        raise ValueError(
            f"--area has a size of {size:,.3g} and a distance of {distance:,.0f} from the "
            f"measurements, which is implausible: {advice}"
        )


def _rasterize_walls(domain: ClippedDomain, grid: Grid) -> tuple[Array, float]:
    """Return the wall mask, [iy, ix], and the fraction of the domain's area that it loses.

    A cell that overlaps the domain is open, so that the target can reach the boundary, unless a
    barrier thinner than a cell has to be blocked there.
    """
    x, y = np.meshgrid(grid.xs, grid.ys)
    width, height = np.array(grid.cell)
    is_boundary = domain.find_boundary_cells(x, y, width, height)
    boundary_cells = _build_boxes(x[is_boundary], y[is_boundary], width, height)
    overlaps = shapely.intersection(boundary_cells, domain.geometry)
    inside_areas = domain.contains(x, y) * width * height
    inside_areas[is_boundary] = shapely.area(overlaps)
    walls = inside_areas == 0

    is_split = is_boundary.copy()  # a barrier runs through the cell
    is_split[is_boundary] = [len(extract_polygons(overlap)) > 1 for overlap in overlaps]
    walls[is_split] = _are_disconnected(domain.geometry, x[is_split], y[is_split], width, height)

    # A barrier may also cover the face between two cells. The one with less area becomes a wall.
    x_faces = np.s_[:, :-1], np.s_[:, 1:], (FACE_THICKNESS * width, height)
    y_faces = np.s_[:-1, :], np.s_[1:, :], (width, FACE_THICKNESS * height)
    for lower, upper, face_size in (x_faces, y_faces):
        is_blocked = is_boundary[lower] & is_boundary[upper] & ~walls[lower] & ~walls[upper]
        face_x, face_y = ((centres[lower] + centres[upper])[is_blocked] / 2 for centres in (x, y))
        faces = _build_boxes(face_x, face_y, *face_size)
        is_blocked[is_blocked] = ~shapely.intersects(domain.geometry, faces)
        walls[lower] |= is_blocked & (inside_areas[lower] <= inside_areas[upper])
        walls[upper] |= is_blocked & (inside_areas[lower] > inside_areas[upper])
    return walls, _compute_lost_fraction(walls, inside_areas, domain.polygon_count)


def _are_disconnected(
    geometry: shapely.Geometry, x: Array, y: Array, width: Array, height: Array
) -> list[bool]:
    """Return for each cell whether its parts of `geometry` stay separate in its 3 × 3 block."""
    neighbourhoods = shapely.intersection(_build_boxes(x, y, 3 * width, 3 * height), geometry)
    cells = _build_boxes(x, y, width, height)
    return [
        sum(polygon.intersects(cell) for polygon in extract_polygons(neighbourhood)) > 1
        for neighbourhood, cell in zip(neighbourhoods, cells, strict=True)
    ]


def _compute_lost_fraction(walls: Array, inside_areas: Array, polygon_count: int) -> float:
    """Return the fraction of the area outside the `polygon_count` largest open components."""
    labels, _ = ndimage.label(~walls)
    component_areas = np.sort(np.bincount(labels.ravel(), inside_areas.ravel())[1:])
    return float(1 - component_areas[-polygon_count:].sum() / inside_areas.sum())


def _build_boxes(x: Array, y: Array, width: Array, height: Array) -> Array:
    return shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
