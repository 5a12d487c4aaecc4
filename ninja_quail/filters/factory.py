"""Construction of a filter from a built-in name or a user's factory function."""

import inspect
from collections.abc import Callable
from functools import partial

from .._utils import checks
from .._utils.seeds import Seed, create_rng, use_default_seed
from .grid import GridFilter
from .kalman import KalmanFilter
from .particle import ParticleFilter
from .plain import PlainFilter
from .protocol import Filter, FilterInput

FILTER_CLASSES: dict[str, Callable[..., Filter]] = {
    "grid": GridFilter,
    "plain": PlainFilter,
    "kalman": KalmanFilter,
    "particle": ParticleFilter,
}

#: A filter's name, or a factory with the parameters (grid, prior, motion), such as its class.
type FilterLike = str | Callable[..., Filter]


def create_filter(filter_spec: FilterLike, filter_input: FilterInput, rng: Seed = 0) -> Filter:
    """Create a filter for the model in `filter_input`. A stochastic filter is seeded by `rng`."""
    factory = filter_spec if callable(filter_spec) else FILTER_CLASSES[get_filter_name(filter_spec)]
    model = filter_input.grid, filter_input.prior, filter_input.motion
    if factory is GridFilter:
        return GridFilter(*model, refine=filter_input.refine)
    if factory is PlainFilter:
        return PlainFilter(*model, discrete=not filter_input.refine)
    bound_keywords = factory.keywords if isinstance(factory, partial) else {}
    free_parameters = inspect.signature(factory).parameters.keys() - bound_keywords.keys()
    keywords: dict[str, object] = {}
    if "rng" in free_parameters:
        keywords["rng"] = create_rng(rng)
    filter_class = factory.func if isinstance(factory, partial) else factory
    if isinstance(filter_class, type) and issubclass(filter_class, GridFilter | PlainFilter):
        state_space = {"refine": filter_input.refine, "discrete": not filter_input.refine}
        keywords |= {name: state_space[name] for name in free_parameters & state_space.keys()}
    with use_default_seed(rng):
        estimator = factory(*model, **keywords)
    if filter_input.has_motion and not hasattr(estimator, "predict"):
        name = get_filter_name(filter_spec)
        raise ValueError(f"the target moves, so filter {name} needs predict(dt, control)")
    return estimator


def get_filter_name(filter_spec: FilterLike) -> str:
    """Return the filter's label for tables and legends. Raise ValueError for an unknown name."""
    if isinstance(filter_spec, partial):
        return get_filter_name(filter_spec.func)
    if callable(filter_spec):
        return getattr(filter_spec, "__name__", "custom")
    if not isinstance(filter_spec, str) or filter_spec not in FILTER_CLASSES:
        allowed = f"a filter's class, or one of {', '.join(FILTER_CLASSES)}"
        raise checks.build_error("filter", allowed, filter_spec)
    return filter_spec
