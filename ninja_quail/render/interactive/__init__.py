"""Interactive front ends that rerun a scenario, with the same seed, when a parameter changes.

- `state`: the parameter values, the current run and its rendering, which both front ends share.
- `window`: the matplotlib window of `--live`.
- `widgets`: the ipywidgets of `interact`, for notebooks.
"""
