"""Coordinate reference systems, and the local projection in which the filter works.

The local projection is azimuthal equidistant on the ellipsoid of the file's CRS. A point at
geodesic distance d and azimuth α from the centre maps to

    (x, y) = d · (sin α, cos α),

so distances and bearings to the centre are exact at any range. Without a CRS it is the identity.

Points are arrays of shape (count, 2). Bearings are in degrees, clockwise from north or +y.
"""

import math
import textwrap
from functools import cached_property

import numpy as np
import pyproj
from pyproj.enums import TransformDirection

from ..._utils.arrays import Array

#: In degrees. A CRS is often used slightly outside its area, such as a UTM zone in the next zone.
AREA_OF_USE_MARGIN = 8.0


class CoordinateSystem:
    """The coordinate system of a file: geographic, projected, or Cartesian without a CRS.

    Attributes
    ----------
    name : the value of --crs, or None
    crs : the parsed CRS; None if `name` is None or "local"
    is_geographic : whether coordinates are longitude and latitude
    metres_per_unit : the unit of all lengths; that of x and y, or 1 for geographic coordinates
    """

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.crs = None if name is None or str(name).lower() == "local" else parse_crs(name)
        self.is_geographic = self.crs is not None and self.crs.is_geographic
        self.metres_per_unit = 1.0
        if self.crs is not None and not self.is_geographic:
            self.metres_per_unit = self.crs.axis_info[0].unit_conversion_factor

    def to_wgs84(self, points: Array) -> Array:
        """Convert points to WGS 84 (longitude, latitude)."""
        return _transform_points(self._wgs84_transformer, points)

    def are_valid_positions(self, points: Array) -> Array:
        """Return whether each point has a finite longitude and latitude."""
        if self.crs is None:
            return np.ones(len(points), dtype=bool)
        return np.isfinite(self._to_geodetic(points)).all(axis=1)

    def validate_area_of_use(self, points: Array) -> None:
        """Raise ValueError if most points are far outside the CRS's area of use."""
        if self.crs is None or self.crs.area_of_use is None or self._are_in_area_of_use(points):
            return
        x, y = np.median(points, axis=0)
        area_name = textwrap.shorten(self.crs.area_of_use.name, 70, placeholder="…")
        advice = "check --crs"
        if self._are_in_area_of_use(points[:, ::-1]):
            advice = "x and y seem to be swapped: assign them with --columns x=NAME,y=NAME"
        raise ValueError(
            f"coordinates such as ({x:.10g}, {y:.10g}) lie far outside the area of {self.name} "
            f"({area_name}); {advice}"
        )

    def solve_inverse_geodesic(self, starts: Array, ends: Array) -> tuple[Array, Array, Array]:
        """Return the initial azimuth, final azimuth and length of the geodesics between points."""
        starts, ends = map(self._to_geodetic, np.broadcast_arrays(starts, ends))
        solution = self._geod.inv(*starts.T.tolist(), *ends.T.tolist())
        azimuths, back_azimuths, metres = map(np.array, solution)
        return azimuths, back_azimuths + 180, metres / self.metres_per_unit

    def solve_direct_geodesic(self, start: Array, azimuths: Array, lengths: Array) -> Array:
        """Return the end points of geodesics from one point."""
        lon, lat = self._to_geodetic(start[None]).repeat(len(lengths), axis=0).T.tolist()
        metres = lengths * self.metres_per_unit
        solution = self._geod.fwd(lon, lat, azimuths.tolist(), metres.tolist())
        ends = np.column_stack(solution[:2]) / self._degrees_per_unit
        return _transform_points(self._geodetic_transformer, ends, TransformDirection.INVERSE)

    def convert_grid_bearings(self, points: Array, grid_bearings: Array) -> Array:
        """Convert bearings taken at `points` from grid north (+y) to true north."""
        if self.crs is None or self.is_geographic:
            return grid_bearings
        return self.solve_inverse_geodesic(points, points + compute_unit_vectors(grid_bearings))[0]

    def _to_geodetic(self, points: Array) -> Array:
        """Convert points to longitude and latitude in degrees, on the CRS's own datum."""
        return _transform_points(self._geodetic_transformer, points) * self._degrees_per_unit

    def _are_in_area_of_use(self, points: Array) -> bool:
        assert self.crs is not None and self.crs.area_of_use is not None
        west, south, east, north = self.crs.area_of_use.bounds
        lon, lat = np.nan_to_num(self.to_wgs84(points), posinf=1e9).T
        margin = AREA_OF_USE_MARGIN
        width = (east - west) % 360.001  # not 360, which would give a global area zero width
        in_longitude = (lon - west + margin) % 360 <= width + 2 * margin
        in_latitude = (south - margin < lat) & (lat < north + margin)
        return bool(np.mean(in_longitude & in_latitude) >= 0.5)

    @cached_property
    def _geodetic_crs(self) -> pyproj.CRS:
        assert self.crs is not None and self.crs.geodetic_crs is not None
        return self.crs.geodetic_crs

    @cached_property
    def _geod(self) -> pyproj.Geod:
        geod = self._geodetic_crs.get_geod()
        assert geod is not None
        return geod

    @cached_property
    def _degrees_per_unit(self) -> float:
        """The angular unit of the geodetic CRS, which may be the gon."""
        return math.degrees(self._geodetic_crs.axis_info[0].unit_conversion_factor)

    @cached_property
    def _geodetic_transformer(self) -> pyproj.Transformer:
        return pyproj.Transformer.from_crs(self.crs, self._geodetic_crs, always_xy=True)

    @cached_property
    def _wgs84_transformer(self) -> pyproj.Transformer:
        return pyproj.Transformer.from_crs(self.crs, "EPSG:4326", always_xy=True)


class LocalProjection:
    """Azimuthal equidistant projection: ground distances east and north of a centre.

    Parameters
    ----------
    coordinate_system : CoordinateSystem
        That of the input file. If it has no CRS, the projection is the identity.
    centre : ndarray, shape (2,)
        The origin, in the file's coordinates.
    """

    def __init__(self, coordinate_system: CoordinateSystem, centre: Array) -> None:
        self.coordinate_system = coordinate_system
        self.centre = centre

    @classmethod
    def from_points(cls, coordinate_system: CoordinateSystem, points: Array) -> LocalProjection:
        """Centre on the point nearest to the median, which is robust to typos and the date line."""
        index = np.abs(points - np.median(points, axis=0)).sum(axis=1).argmin()
        return cls(coordinate_system, points[index])

    def project(self, points: Array) -> Array:
        """Convert points from the file's coordinates to projected coordinates."""
        return self.project_with_north(points)[0]

    def project_with_north(self, points: Array) -> tuple[Array, Array]:
        """Return the projected points, and at each the bearing of true north from +y."""
        system = self.coordinate_system
        if system.crs is None:
            return points, np.zeros(len(points))
        azimuths, end_azimuths, distances = system.solve_inverse_geodesic(self.centre[None], points)
        north_bearings = np.where(distances > 0, wrap_degrees(azimuths - end_azimuths), 0)
        return distances[:, None] * compute_unit_vectors(azimuths), north_bearings

    def restore(self, points: Array) -> Array:
        """Convert projected points to the file's coordinates. This is the inverse of `project`.

        Parameters
        ----------
        points : ndarray, shape (count, 2)
            Projected (x, y), such as points of an estimate's `belief`.

        Returns
        -------
        ndarray, shape (count, 2)
            (x, y) or (longitude, latitude), as in the input file.
        """
        system = self.coordinate_system
        if system.crs is None:
            return points
        distances = np.hypot(*points.T)
        return system.solve_direct_geodesic(self.centre, compute_bearings(points), distances)

    def compute_centre_distance(self, projection: LocalProjection) -> float:
        """Return the distance in metres between the two centres. It needs a CRS."""
        (centre,) = self.project(projection.centre[None])
        return float(np.hypot(*centre)) * self.coordinate_system.metres_per_unit

    def compute_distortion(self, stations: Array, target: Array) -> tuple[Array, Array]:
        """Return the absolute errors of the projected bearing and distance from each station.

        `stations` and `target`, (2,), are in projected coordinates.
        """
        system = self.coordinate_system
        if system.crs is None:
            return np.zeros(len(stations)), np.zeros(len(stations))
        origins = self.restore(stations)
        azimuths, _, distances = system.solve_inverse_geodesic(origins, self.restore(target[None]))
        _, north_bearings = self.project_with_north(origins)
        offsets = target - stations
        bearing_errors = wrap_degrees(azimuths + north_bearings - compute_bearings(offsets))
        return np.abs(bearing_errors), np.abs(distances - np.hypot(*offsets.T))


def parse_crs(name: str) -> pyproj.CRS:
    """Return the horizontal CRS with this name, or raise ValueError."""
    try:
        crs = pyproj.CRS(name)
    except pyproj.exceptions.CRSError:
        raise ValueError(
            f"unknown --crs {name!r}: give a code such as EPSG:32622, or local"
        ) from None
    if not (crs.is_geographic or crs.is_projected):
        raise ValueError(
            f"--crs {name} ({crs.name}) is not horizontal: give a geographic or projected CRS"
        )
    return crs


def compute_bearings(vectors: Array) -> Array:
    return np.degrees(np.arctan2(*vectors.T))


def compute_unit_vectors(bearings: Array) -> Array:
    radians = np.radians(bearings)
    return np.column_stack([np.sin(radians), np.cos(radians)])


def wrap_degrees(angles: Array) -> Array:
    """Wrap angles to [-180, 180)."""
    return (angles + 180) % 360 - 180


def _transform_points(
    transformer: pyproj.Transformer,
    points: Array,
    direction: TransformDirection = TransformDirection.FORWARD,
) -> Array:
    x, y = points.T.tolist()
    return np.column_stack(transformer.transform(x, y, direction=direction))
