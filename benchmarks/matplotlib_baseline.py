"""Render the classic scenario by matplotlib's usual recipe, as a baseline for rendering time.

python benchmarks/matplotlib_baseline.py VIEW THEME FILE

The recipe is FuncAnimation, with Pillow for a GIF, ffmpeg for an MP4 and to_jshtml for HTML. Each
`build_…_view` function creates its artists and returns `draw_frame(step)`. Steps count from 1.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import animation, pyplot
from matplotlib.backends.backend_pdf import PdfPages

TARGET = np.array([3, 5])
SIGMA = 2
STEP_COUNT = 100

view, theme, output_path = sys.argv[1], sys.argv[2], Path(sys.argv[3])
pyplot.switch_backend("agg")
pyplot.style.use("dark_background" if theme == "dark" else "default")

# The histogram filter, for all steps at once. Arrays are [step, iy, ix].
measurements = np.random.default_rng(0).normal(TARGET, SIGMA, (STEP_COUNT, 2))
centres = np.arange(0.025, 10, 0.05)
residuals_x = centres - measurements[:, 0, None, None]
residuals_y = centres[:, None] - measurements[:, 1, None, None]
log_likelihoods = -(residuals_x**2 + residuals_y**2) / (2 * SIGMA**2)
log_posteriors = log_likelihoods.cumsum(axis=0)
beliefs = np.exp(log_posteriors - log_posteriors.max(axis=(1, 2), keepdims=True))
marginals = np.stack([beliefs.sum(axis=1), beliefs.sum(axis=2)], axis=1)
means = marginals @ centres / marginals.sum(axis=2)
errors = np.linalg.norm(means - TARGET, axis=1)

figure = pyplot.figure(figsize=(9.6, 5.4), dpi=100)


def add_heat_map(ax):
    ax.plot(*TARGET, "*")
    return ax.imshow(beliefs[0], "magma", origin="lower", extent=(0, 10, 0, 10), vmin=0, vmax=1)


def build_flat_view():
    belief_ax, error_ax = figure.subplots(ncols=2)
    image = add_heat_map(belief_ax)
    figure.colorbar(image, ticks=[])
    measurement_markers, mean_marker = belief_ax.plot([], [], ".", [], [], "+")
    (error_line,) = error_ax.plot([], [])
    error_ax.set(xlabel="squawk", ylabel="error", xlim=(0, STEP_COUNT), ylim=(0, 3))

    def draw_frame(step):
        image.set_data(beliefs[step - 1])
        measurement_markers.set_data(measurements[:step].T)
        mean_marker.set_data(means[step - 1, :, None])
        error_line.set_data(range(step), errors[:step])
        belief_ax.set_title(f"after {step} squawks: off by {errors[step - 1]:.2f}")

    return draw_frame


def build_bayes_view():
    images = [add_heat_map(ax) for ax in figure.subplots(ncols=3)]

    def draw_frame(step):
        prior = beliefs[max(step - 2, 0)]
        likelihood = np.exp(log_likelihoods[step - 1])
        for image, values in zip(images, (prior, likelihood, beliefs[step - 1]), strict=True):
            image.set_data(values)
        figure.suptitle(f"prior × likelihood = posterior, at squawk {step}")

    return draw_frame


def build_surface_view():
    ax = figure.add_subplot(projection="3d")

    def draw_frame(step):
        ax.clear()
        ax.plot_surface(*np.meshgrid(centres, centres), beliefs[step - 1], cmap="magma")
        ax.set_title(f"after {step} squawks")

    return draw_frame


view_builders = {"flat": build_flat_view, "bayes": build_bayes_view, "surface": build_surface_view}
draw_frame = view_builders[view]()
steps = range(1, STEP_COUNT + 1)
if output_path.suffix == ".png":
    draw_frame(STEP_COUNT)
    figure.savefig(output_path)
elif output_path.suffix == ".pdf":
    with PdfPages(output_path) as document:
        for step in steps:
            draw_frame(step)
            document.savefig(figure)
else:
    figure_animation = animation.FuncAnimation(figure, draw_frame, steps)
    if output_path.suffix == ".html":
        output_path.write_text(figure_animation.to_jshtml(fps=10))
    else:
        writer = "pillow" if output_path.suffix == ".gif" else "ffmpeg"
        figure_animation.save(output_path, writer, fps=10)
