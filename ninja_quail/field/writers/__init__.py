"""Output of `locate` and `track`.

results : `Results`, and its CSV, Movebank and GeoJSON formats
maps : conversion of estimates to the maps and animations of `render`

To add an output format, extend the suffix constants and `Results.save` in `results`.
"""
