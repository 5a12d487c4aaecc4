"""Panels: the reusable parts from which views are composed.

A panel draws on the `Axes` that it is given, in the colours of a `Theme`. It creates its artists
once, lists those that change in `animated_artists`, and updates them for each frame.

- `markers`: the `Panel` base class, markers, particles, cell borders, legends and the colour bar.
- `belief`: a belief as a heat map with its 95% region and mean, and the automatic zoom.
- `field`: that panel with a run's measurements, ground truth, rivals and throw.
- `time_series`: the estimation error and the mode probabilities against the time step.
- `basemap`: a georeferenced map with a graticule, a scale bar and a north arrow.
"""
