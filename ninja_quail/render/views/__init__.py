"""Views: complete figures, each an `Animation` that lays out panels and updates them per frame.

- `hunt`: `RunAnimation`, the base class of all views of a run; the flat, Bayes and information
  views.
- `surface`: the posterior as a 3D surface.
- `side_by_side`: several runs at one scale.
- `maps`: field results on a georeferenced map.
- `charts`: sweeps, error-bound maps and learned parameters.
- `lessons`: the figures of the lessons.

To add a view of a run:

1. Subclass `hunt.RunAnimation` in this package. Create the artists in `__init__`, and append those
   that change to `animated_artists`.
2. Implement `show_frame`. If it changes anything else, such as axis limits, override
   `get_background_key` too.
3. Register the class under its name in `VIEWS`, in `render/__init__.py`. Every output format then
   works with it. `_create_view_factory`, there too, rejects options that a view cannot show.
4. Add that name to the choices of `--view`, in `cli/flags.py`.
"""
