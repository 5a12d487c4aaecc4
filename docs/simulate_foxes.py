"""Write examples/foxes.xlsx and examples/island.geojson, the worked example in docs/field.md.

python docs/simulate_foxes.py, from the project's root
"""

import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pyproj
import shapely

CRS = "EPSG:32633"
ORIGIN = np.array([412_000, 6_651_000])  # in CRS; all other positions are metres from it
TOWERS = {"North": (900, 1750), "East": (2450, 950), "South": (1350, 80), "West": (120, 800)}
HOME_RANGE_CENTRES = {"F01": (700, 1150), "F02": (1900, 1150), "F03": (1250, 480)}
ISLAND_CENTRE = (1280, 920)
BEARING_SIGMA, BEARING_BIAS = 3, 1.5  # degrees
FIX_COUNT, TRIAL_COUNT = 36, 25
# In these fixes, counted from 0, the second tower's bearing is a multipath outlier.
OUTLIER_FIX_INDICES = 7, 20
OUTLIER_DEGREES = 35
# This fix has only three bearings, so its outlier cannot be identified.
AMBIGUOUS_FIX_INDEX = 20


def main():
    rng = np.random.default_rng(1)
    lake = build_irregular_ellipse((1280, 1050), (330, 190), 0.1)
    land = build_irregular_ellipse(ISLAND_CENTRE, (1330, 960), 0.07) - lake

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    write_bearings(workbook.create_sheet("bearings"), rng, land)
    write_towers(workbook.create_sheet("towers"))
    write_trials(workbook.create_sheet("trials"), rng, land)
    workbook.save("examples/foxes.xlsx")
    write_geojson(Path("examples/island.geojson"), land)


def build_irregular_ellipse(centre, semi_axes, amplitude):
    """Return an ellipse whose radius is perturbed by sinusoids of this relative amplitude."""
    angles = np.linspace(0, 2 * np.pi, 120)
    perturbation = np.sin(3 * angles + 1) + np.sin(5 * angles) / 2 + np.sin(11 * angles) / 4
    radii = 1 + amplitude * perturbation
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    vertices = radii[:, None] * directions * semi_axes + centre
    return shapely.Polygon(vertices[:-1])


def sample_fix(rng, land, mean, sigma):
    """Return a Gaussian position on `land`, and its bearing from each tower, from grid north."""
    while not land.contains(shapely.Point(position := rng.normal(mean, sigma))):
        pass
    true_bearings = np.degrees(np.arctan2(*(position - list(TOWERS.values())).T))
    return position, np.rint(rng.normal(true_bearings + BEARING_BIAS, BEARING_SIGMA)) % 360


def write_bearings(sheet, rng, land):
    sheet.append(["Fix", "Animal", "Sex", "Timestamp", "Tower", "Bearing"])
    animals = list(HOME_RANGE_CENTRES)
    for fix_index in range(FIX_COUNT):
        day, animal_index = divmod(fix_index, len(animals))
        animal = animals[animal_index]
        sex = "fmf"[animal_index]
        timestamp = datetime(2026, 5, 4 + day, 6) + timedelta(minutes=30 * animal_index)
        _, bearings = sample_fix(rng, land, HOME_RANGE_CENTRES[animal], 210)
        if fix_index in OUTLIER_FIX_INDICES:
            bearings[1] = (bearings[1] + OUTLIER_DEGREES) % 360
        tower_count = 3 if fix_index == AMBIGUOUS_FIX_INDEX else len(TOWERS)
        for tower, bearing in list(zip(TOWERS, bearings, strict=True))[:tower_count]:
            sheet.append([fix_index + 1, animal, sex, timestamp, tower, bearing])
    sheet.column_dimensions["D"].width = 20


def write_towers(sheet):
    sheet.append(["Tower", "Easting", "Northing"])
    for tower, position in TOWERS.items():
        sheet.append([tower, *(ORIGIN + position).tolist()])


def write_trials(sheet, rng, land):
    sheet.append(["Fix", "Tower", "Bearing", "true_x", "true_y"])
    for trial_index in range(TRIAL_COUNT):
        position, bearings = sample_fix(rng, land, ISLAND_CENTRE, 450)
        for tower, bearing in zip(TOWERS, bearings, strict=True):
            sheet.append([trial_index + 1, tower, bearing, *np.rint(ORIGIN + position).tolist()])


def write_geojson(path, land):
    transformer = pyproj.Transformer.from_crs(CRS, "EPSG:4326", always_xy=True)

    def convert_to_degrees(points):
        return np.transpose(transformer.transform(*(ORIGIN + points).T)).round(5)

    polygon = shapely.geometry.polygon.orient(shapely.transform(land, convert_to_degrees))
    path.write_text(json.dumps(shapely.geometry.mapping(polygon)) + "\n")


if __name__ == "__main__":
    main()
