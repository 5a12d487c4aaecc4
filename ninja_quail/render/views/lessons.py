"""The figures of the lessons: a joint density, a discrete Bayes filter and a coin's bias."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.mplot3d import Axes3D
lazy from scipy.special import betaln

from ..._utils.arrays import Array, Pair
from ...lessons import Coin, DiscreteFilter, Joint
from ..animation import Animation, StaticFigure
from ..panels.markers import add_legend
from ..theme import FigureLike, Style, Theme, find_font_families
from .surface import add_3d_axes

# With more states than these, bars and transition matrices are drawn without their values.
MAX_LABELLED_BARS = 6
MAX_LABELLED_MATRIX_STATES = 4


class _JointSlice(NamedTuple):
    """A line through the joint density, and the conditional density that is proportional to it."""

    positions: Array  # H along the line
    measurements: Array  # D along the line
    conditional_x: Array
    conditional_density: Array
    colour: str
    title: str
    x_label: str
    normalizer_label: str


class JointChart(StaticFigure):
    """The joint density P(H, D) as a surface, with the likelihood and posterior as its slices."""

    title = "Likelihood and posterior are two slices of one surface"

    def __init__(self, figure: FigureLike, theme: Theme, joint: Joint) -> None:
        super().__init__(figure, theme)
        self._joint = joint
        half_range = 3.2 * np.hypot(joint.spread, joint.sigma)
        bounds = joint.centre - half_range, joint.centre + half_range, joint.fixed, joint.heard
        low, high = self._limits = min(bounds), max(bounds)
        self._surface_ax = self._draw_surface()
        samples = np.union1d(
            np.linspace(low, high, 200), np.r_[joint.measurements, joint.positions]
        )
        samples = samples[(samples >= low) & (samples <= high)]
        likelihood = _JointSlice(
            positions=np.full_like(samples, joint.fixed),
            measurements=samples,
            conditional_x=joint.measurements,
            conditional_density=joint.likelihood,
            colour=theme.blue,
            title=f"Likelihood P(D | H = {joint.fixed:g})",
            x_label="squawk D",
            normalizer_label="P(H)",
        )
        posterior = _JointSlice(
            positions=samples,
            measurements=np.full_like(samples, joint.heard),
            conditional_x=joint.positions,
            conditional_density=joint.posterior,
            colour=theme.red,
            title=f"Posterior P(H | D = {joint.heard:g})",
            x_label="position H",
            normalizer_label=f"its area P(D) = {joint.evidence:.3g}",
        )
        self._draw_slice(likelihood, samples, bottom=0.57)
        self._draw_slice(posterior, samples, bottom=0.12)

    def _draw_surface(self) -> Axes3D:
        theme, joint = self.theme, self._joint
        ax = add_3d_axes(self.figure, theme, (0.0, 0.03, 0.56, 0.87), elevation=32, azimuth=-35)
        samples = np.linspace(*self._limits, 81)
        # Half of the mesh rows follow the ridge D = H, which resolves it however narrow it is.
        ridge_offsets = joint.sigma * np.linspace(-4, 4, 41)[:, None]
        ridge_rows = np.clip(samples + ridge_offsets, *self._limits)
        positions, uniform_rows = np.meshgrid(samples, samples[::2])
        positions = np.vstack([positions, positions])
        measurements = np.sort(np.vstack([uniform_rows, ridge_rows]), axis=0)
        density = np.exp(joint.log_density(positions, measurements))
        style: Style = {"cmap": theme.colour_map, "edgecolor": theme.border, "linewidth": 0.15}
        # The keywords are applied in order, and the result depends on alpha following edgecolor.
        ax.plot_surface(positions, measurements, density, rcount=82, ccount=81, **style, alpha=0.8)
        ax.set(xlabel="position H", ylabel="squawk D", xlim=self._limits, ylim=self._limits)
        ax.set_zlabel("joint density P(H, D)", labelpad=-10)
        return ax

    def _draw_slice(self, joint_slice: _JointSlice, samples: Array, bottom: float) -> None:
        """Draw the slice on the surface, and in axes of its own at the figure fraction `bottom`."""
        x, y, colour = joint_slice.positions, joint_slice.measurements, joint_slice.colour
        density = np.exp(self._joint.log_density(x, y))
        self._surface_ax.plot(x, y, density, color=colour, linewidth=2.6, zorder=5)
        self._surface_ax.plot(x, y, 0, color=colour, linewidth=1, linestyle="--", zorder=4)
        rectangle = 0.64, bottom, 0.335, 0.25
        ax = self.figure.add_axes(rectangle, xlim=self._limits, xlabel=joint_slice.x_label)
        ax.set_title(joint_slice.title, color=colour, size=12)
        ax.fill_between(samples, density, color=colour, alpha=0.45, linewidth=0, label="the slice")
        label = f"slice ÷ {joint_slice.normalizer_label}"
        conditional = joint_slice.conditional_density
        ax.plot(joint_slice.conditional_x, conditional, color=colour, linewidth=2, label=label)
        ax.set_ylim(0, 1.55 * conditional.max())
        ax.legend(loc="upper left", fontsize=9)
        ax.grid(True)


class DiscreteChart(StaticFigure):
    """A row for each event: prior, likelihood or transition matrix, normalizer η, posterior."""

    title = "The discrete Bayes filter, step by step"

    def __init__(self, figure: FigureLike, theme: Theme, lesson: DiscreteFilter) -> None:
        super().__init__(figure, theme)
        self._states = lesson.states
        all_text = "".join([*lesson.states, *(event.label for event in lesson.events)])
        self._font_families = find_font_families(all_text)
        lefts, width = (0.17, 0.43, 0.79), 0.185
        row_pitch = 0.8 / max(len(lesson.events), 1)
        row_height = 0.76 * row_pitch
        headings = "prior", "likelihood, or action", "posterior"
        for left, heading in zip(lefts, headings, strict=True):
            figure.text(left + width / 2, 0.845, heading, size=12, ha="center", color=theme.muted)
        figure.text(0.7, 0.845, "normalizer", size=12, ha="center", color=theme.muted)
        for index, event in enumerate(lesson.events):
            bottom = 0.83 - (index + 0.76) * row_pitch
            centred: Style = {"y": bottom + row_height / 2, "va": "center", "ha": "center"}
            label = event.label.replace(": ", ":\n")
            figure.text(0.085, s=label, size=11, family=self._font_families, **centred)
            prior_ax, model_ax, posterior_ax = (
                figure.add_axes((left, bottom, width, row_height)) for left in lefts
            )
            self._draw_bars(prior_ax, event.prior, theme.muted)
            self._draw_bars(posterior_ax, event.posterior, theme.orange)
            if event.normalizer is None:
                self._draw_transition_matrix(model_ax, event.model)
                figure.text(0.7, s="sum over\nthe old states  →", size=10, **centred)
            else:
                self._draw_bars(model_ax, event.model, theme.blue)
                figure.text(0.7, s=f"×  η = {event.normalizer:.4g}  =", size=12, **centred)
            figure.text(0.3925, s="×", size=20, **centred)

    def _draw_bars(self, ax: Axes, values: Array, colour: str) -> None:
        bars = ax.bar(range(len(values)), values, color=colour, width=0.6)
        if len(values) <= MAX_LABELLED_BARS:
            ax.bar_label(bars, fmt="%.4g", padding=2, size=10)
        ax.set(ylim=(0, 1.3 * max(1, values.max())), yticks=[])
        ax.set_xticks(range(len(values)), self._states, family=self._font_families)

    def _draw_transition_matrix(self, ax: Axes, matrix: Array) -> None:
        ax.imshow(matrix, cmap=self.theme.colour_map, vmin=0, vmax=2.2, aspect="auto")
        if len(matrix) <= MAX_LABELLED_MATRIX_STATES:
            style: Style = {"ha": "center", "va": "center", "family": self._font_families}
            for (row, column), probability in np.ndenumerate(matrix):
                text = f"{probability:.2g}"
                if len(matrix) == 2:
                    text = f"{self._states[row]} →\n{probability:.3g}"
                ax.text(column, row, text, size=9, **style)
        ax.set_xticks(range(len(matrix)), self._states, family=self._font_families)
        ax.set_yticks([])


class CoinAnimation(Animation):
    """The grid posterior after each toss. A last frame adds the exact Beta and the MCMC samples."""

    title = "What is this coin's bias?"

    def __init__(self, figure: FigureLike, theme: Theme, coin: Coin) -> None:
        super().__init__(figure, theme)
        self._coin = coin
        self._limits: tuple[float, float, float] = (0, 1, 0)  # minimum x, maximum x, maximum y
        self._is_comparison_drawn = False
        ax = self._ax = figure.add_axes((0.065, 0.18, 0.57, 0.68), xlabel="θ, the chance of heads")
        ax.set_ylabel("posterior density")
        ax.ticklabel_format(axis="y", scilimits=(-3, 3))
        ax.locator_params(axis="x", nbins=5)
        ax.grid(True)
        (self._band,) = ax.fill(
            [0], [0], color=theme.orange, alpha=0.3, linewidth=0, label="95% interval"
        )
        (self._grid_curve,) = ax.plot([], [], color=theme.orange, linewidth=2.6, label="grid")
        self._mle_line = ax.axvline(0, color=theme.yellow, linewidth=1.2, label="MLE")
        self._map_line = ax.axvline(
            0, color=theme.pink, linewidth=1.6, linestyle=(0, (4, 4)), label="MAP"
        )
        self.animated_artists += [self._band, self._grid_curve, self._mle_line, self._map_line]
        truth_lines = []
        if coin.theta is not None:
            truth_lines.append(ax.axvline(coin.theta, color=theme.green, label="true θ"))
        (self._exact_curve,) = ax.plot(
            [], [], "--", color=theme.foreground, linewidth=1.2, label="exact Beta"
        )
        self._histogram = ax.stairs(
            [0], [0, 1], color=theme.blue, linewidth=1.2, label="Metropolis"
        )
        posteriors = self._grid_curve, self._exact_curve, self._histogram
        add_legend(figure, [*posteriors, self._band, self._mle_line, self._map_line, *truth_lines])
        self._trace_ax = figure.add_axes(
            (0.715, 0.18, 0.26, 0.3), xlabel="draw", xlim=(0, len(coin.metropolis_samples))
        )
        self._trace_ax.set(title="Metropolis trace of θ", ylim=self._compute_sample_range())
        self._summary_text = figure.text(0.68, 0.86, "", va="top", linespacing=1.6, size=11)

    @property
    def frame_count(self) -> int:
        return len(self._coin.count_history) + 1

    def iter_frames(self, start: int) -> Iterator[None]:
        last_index = self.frame_count - 1
        # The last frame is drawn over the final posterior, so that is always set.
        for heads, tails in self._coin.count_history[min(start, last_index - 1) :]:
            self._show_posterior(heads, tails)
            if start < last_index:
                yield
        self._draw_comparison()
        yield

    def get_background_key(self) -> Hashable:
        return self._limits, self._is_comparison_drawn

    def _compute_sample_range(self) -> Pair:
        """Return the range of θ for the MCMC samples: the final 95% interval with a margin."""
        low, high = self._coin.compute_interval(self._coin.probability)
        margin = 0.7 * (high - low)
        return max(low - margin, 0), min(high + margin, 1)

    def _show_posterior(self, heads: int, tails: int) -> None:
        coin = self._coin
        probability = coin.compute_posterior(heads, tails)
        density = probability / np.diff(coin.edges)
        low, high = coin.compute_interval(probability)
        inside = (coin.thetas >= low) & (coin.thetas <= high)
        self._grid_curve.set_data(coin.thetas, density)
        band_x, band_y = np.r_[low, coin.thetas[inside], high], np.r_[0, density[inside], 0]
        self._band.set_xy(np.column_stack([band_x, band_y]))
        estimates = coin.compute_mle_and_map(heads, tails)
        for line, estimate in zip((self._mle_line, self._map_line), estimates, strict=True):
            line.set_xdata([np.nan if estimate is None else estimate] * 2)
        self.counter = f"{heads:,} heads, {tails:,} tails"
        self._update_limits(low, high, density.max())

    def _update_limits(self, low: float, high: float, max_density: float) -> None:
        """Rescale the axes only if the 95% interval, `low` to `high`, or the peak requires it."""
        left, right, top = self._limits
        width = high - low
        if width < (right - left) / 25 or low < left or high > right:
            left, right = max(low - 3 * width, 0), min(high + 3 * width, 1)
            top = 0  # forces a new y limit
        # A U-shaped Beta density is unbounded, so the interval's width also limits the scale.
        peak = min(max_density, 4 / width)
        top = top if 1.03 * peak < top else 1.7 * peak
        self._limits = left, right, top
        self._ax.set(xlim=(left, right), ylim=(0, top))

    def _draw_comparison(self) -> None:
        coin = self._coin
        alpha, beta = coin.beta_parameters
        thetas, samples = coin.thetas, coin.metropolis_samples
        # The grid is symmetric about 1/2, so thetas[::-1] is 1 - thetas.
        log_kernel = (alpha - 1) * np.log(thetas) + (beta - 1) * np.log(thetas[::-1])
        self._exact_curve.set_data(thetas, np.exp(log_kernel - betaln(alpha, beta)))
        self.animated_artists.append(self._exact_curve)
        counts, edges = np.histogram(samples, 36, self._compute_sample_range())
        self._histogram.set_data(counts / len(samples) / np.diff(edges), edges)
        self._trace_ax.plot(samples, color=self.theme.blue, linewidth=0.4)
        summary = coin.summary()
        self._summary_text.set_text(
            f"Mean of θ, three ways\ngrid  {summary['grid_mean']:.5g}\n"
            f"Beta({alpha:.9g}, {beta:.9g})  {summary['exact_mean']:.5g}\n"
            f"Metropolis  {summary['metropolis_mean']:.5g} ± {summary['metropolis_error']:.1g}\n"
            f"{coin.acceptance_rate:.0%} of {len(samples):,} proposals accepted"
        )
        self._is_comparison_drawn = True
