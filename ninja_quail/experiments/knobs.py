"""Knobs: the keyword parameters of a scenario function, read from its signature.

Each becomes a command-line flag, a slider and a sweep axis.
"""

import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from .._utils import checks
from ..filters import FilterLike
from ..scenario import Scenario
lazy from ..render.interactive.state import InteractiveState
lazy from ..render.interactive.widgets import Sliders
lazy from ..render.options import ViewOptions
lazy from ..render.theme import get_theme

#: Flags that every scenario needs. A knob named like any other built-in flag replaces that flag.
RESERVED_NAMES = "seed out json fps size title view smooth filters live sweep trials learn help"
#: A slider is logarithmic if its ends are positive and at least this factor apart.
MIN_LOG_SLIDER_RATIO = 20
_BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
#: The supported types of a knob, with their descriptions for error messages.
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    tuple: "comma-separated numbers",
    str: "text",
}


@dataclass(frozen=True)
class Knob:
    """Help text and slider bounds for a parameter of a scenario function.

    Use it as an annotation: ``sigma: Annotated[float, Knob("noise", 0.1, 10)] = 2.0``.

    Parameters
    ----------
    help : str, optional
        The help text of the flag and the slider.
    low, high : float, optional
        The ends of the slider; they do not restrict the flag. By default they follow from the
        parameter's value.
    """

    help: str = ""
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class KnobParameter:
    """One inspected parameter of a scenario function."""

    name: str
    value_type: type
    default: Any
    knob: Knob
    choices: tuple[object, ...] = ()  # of a Literal
    allows_none: bool = False

    def parse_value(self, text: str) -> object:
        """Convert a command-line argument to the parameter's type."""
        if self.allows_none and text.lower() == "none":
            return None
        try:
            if self.choices:
                return {str(choice): choice for choice in self.choices}[text]
            if self.value_type is bool:
                return _BOOLEAN_VALUES[text.lower()]
            if self.value_type is tuple:
                return tuple(float(part) for part in text.strip("()").split(","))
            if self.value_type is int and float(text).is_integer():
                return int(float(text))
            return self.value_type(text)
        except KeyError, ValueError:
            if self.choices:
                allowed = "one of " + ", ".join(map(str, self.choices))
            else:
                allowed = _TYPE_DESCRIPTIONS[self.value_type]
            raise checks.build_error(self.name, allowed, text) from None

    def compute_slider_range(self, value: float) -> tuple[float, float, bool]:
        """Return (low, high, is_logarithmic) of a slider that includes `value`."""
        scale = abs(value) or 1
        default_range = (scale / 10, scale * 10) if value > 0 else (-2 * scale, 2 * scale)
        low = min(default_range[0] if self.knob.low is None else self.knob.low, value)
        high = max(default_range[1] if self.knob.high is None else self.knob.high, value)
        if self.value_type is int:
            low, high = math.ceil(low), math.ceil(high)
        return low, high, low > 0 and high / low >= MIN_LOG_SLIDER_RATIO


def interact(
    function: Callable[..., Scenario],
    *,
    knobs: Mapping[str, object] | None = None,
    rng: int = 0,
    filters: Sequence[FilterLike] = ("grid",),
    theme: str = "dark",
    title: str | None = None,
    smooth: bool = False,
    hide_quail: bool = False,
) -> Sliders:
    """Create a notebook widget with a figure of a run and a control for each knob.

    Changing a knob reruns the scenario with the same seed.

    Parameters
    ----------
    function : callable
        A scenario function: keyword parameters with defaults in, a `Scenario` out.
    knobs : mapping of str to value, optional
        Initial values that replace the function's defaults.
    rng : int, default 0
        The seed.
    filters : sequence of str or callable, default ("grid",)
        The main filter, followed by any to compare with it. See `run`.
    theme, title, smooth, hide_quail
        As for `Hunt.save`.

    Returns
    -------
    ipywidgets widget
        Its attribute ``hunt`` is the current `Hunt`.

    Raises
    ------
    ModuleNotFoundError
        If the extra "notebook" is not installed.
    """
    if not callable(function):
        allowed = "a scenario function itself, such as classic and not classic()"
        raise checks.build_error("the argument of interact", allowed, function)
    try:
        sliders_type = Sliders  # the first use resolves the lazy import
    except ModuleNotFoundError as error:
        advice = 'install the extra "notebook": in a clone, pip install ".[notebook]"'
        message = f"interact needs {error.name}; {advice}"
        raise ModuleNotFoundError(message, name=error.name) from None
    seed = checks.require_integer("rng", rng, 0, 2**53)
    filters = [filters] if isinstance(filters, str) or callable(filters) else filters
    view_options = ViewOptions(smooth=smooth, hide_quail=hide_quail)
    state = InteractiveState(function, knobs, seed, filters, view_options)
    return sliders_type(state, get_theme(theme), title)


def inspect_knobs(function: Callable[..., object]) -> dict[str, KnobParameter]:
    """Return a scenario function's knobs by name. Parameters of unsupported types are skipped."""
    knobs = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name == "rng" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        if name in RESERVED_NAMES.split():
            message = f"the knob {name!r} is named like the built-in flag --{name}: rename it"
            raise ValueError(message)
        if parameter.default is parameter.empty:
            raise ValueError(f"the knob {name!r} needs a default value")
        if knob := _inspect_parameter(parameter):
            knobs[name] = knob
    return knobs


def get_knob(function: Callable[..., object], name: str) -> KnobParameter:
    """Return the knob called `name`, which may be spelled with hyphens like its flag."""
    knobs = inspect_knobs(function)
    identifier = name.replace("-", "_")
    if identifier not in knobs:
        raise ValueError(f"unknown knob {name!r}; the knobs are: {', '.join(knobs) or 'none'}")
    return knobs[identifier]


def normalize_knob_names(
    function: Callable[..., object], knobs: Mapping[str, object] | None
) -> dict[str, object]:
    """Return a user's knob values under the function's parameter names."""
    return {get_knob(function, name).name: value for name, value in (knobs or {}).items()}


def get_seed_keywords(function: Callable[..., object], seed: int) -> dict[str, int]:
    """Return {"rng": seed} if the function has that parameter, and otherwise {}."""
    return {"rng": seed} if "rng" in inspect.signature(function).parameters else {}


def build_scenario(
    function: Callable[..., Scenario], fixed_knobs: Mapping[str, object], knob: str, value: object
) -> Scenario:
    """Call `function` with one knob overridden, and name that knob and value in any ValueError."""
    try:
        scenario = function(**{**fixed_knobs, knob: value})
    except ValueError as error:
        raise ValueError(f"with {knob}={value}: {error}") from error
    if not isinstance(scenario, Scenario):
        raise checks.build_error("the function's result", "a Scenario", scenario)
    return scenario


def _inspect_parameter(parameter: inspect.Parameter) -> KnobParameter | None:
    annotation = parameter.annotation
    knob = Knob()
    if typing.get_origin(annotation) is Annotated:
        annotation, *metadata = typing.get_args(annotation)
        knob = _parse_metadata(metadata)
    if annotation is parameter.empty:
        annotation = type(parameter.default)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    annotation = next((member for member in members if member is not types.NoneType), None)
    choices = typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()
    value_type = str if choices else typing.get_origin(annotation) or annotation
    if value_type not in _TYPE_DESCRIPTIONS:
        return None
    allows_none = types.NoneType in members
    return KnobParameter(parameter.name, value_type, parameter.default, knob, choices, allows_none)


def _parse_metadata(metadata: list[object]) -> Knob:
    """Return the Knob in `Annotated` metadata, or build one from help text and (low, high)."""
    help_text = next((item for item in metadata if isinstance(item, str)), "")
    bounds = next((item for item in metadata if isinstance(item, tuple)), ())
    return next((item for item in metadata if isinstance(item, Knob)), Knob(help_text, *bounds))
