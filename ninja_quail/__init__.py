"""Grid-based 2D Bayesian localization: a simulator, filters, experiments and figures.

A `Scenario` describes a target, its motion and the sensors. `run` simulates and filters it, and
`replay` filters recorded measurements. Both return a `Hunt`, whose `belief` is the posterior.
`PlainFilter` is the textbook grid filter; `GridFilter`, the default, refines the grid adaptively.

The public names come from a story in which a ninja listens for a quail in the bushes:

=================  ==========================================================
quail              the target
squawk, reading    a measurement epoch, and one sensor's measurement in it
ninja              the estimator; the class `Ninja` is a mobile sensor
ear                a sensor factory: a function from a position to a sensor
hunt               one run of a filter over a sequence of measurements
rival              another estimator, with different model assumptions
shuriken, throw    the final decision: the disc of highest probability
knob               a scenario parameter
behaviour          a mode of a Markov-switching motion model
=================  ==========================================================

Points are ``(x, y)``, arrays over the grid are indexed ``[iy, ix]``, ``sigma`` is a standard
deviation, and invalid input raises `ValueError`.
"""

from . import lessons
from .belief import Belief
from .cli import main
from .densities import Region
from .distributions.base import Bernoulli, Distribution
from .distributions.normal import Normal, Normal2D, VonMises
from .experiments.bounds import error_map
from .experiments.knobs import Knob, interact
from .experiments.learning import Learned, learn
from .experiments.sweeps import Sweep, sweep
from .filters import Filter, GridFilter, KalmanFilter, ParticleFilter, PlainFilter, smooth
from .filters.protocol import Step
from .grid import Grid
from .hunt import Hunt, replay, run
from .motion import Behaviours, Moves, RandomWalk
from .ninja import Ninja
from .planning.information import information
from .planning.placement import information_map
from .scenario import Scenario
from .sensors import (
    ArrivalSensor,
    BearingSensor,
    DetectionSensor,
    PositionSensor,
    RangeSensor,
    Sensor,
    SignalSensor,
)
from .shuriken import Throw, aim

__all__ = [
    "ArrivalSensor",
    "BearingSensor",
    "Behaviours",
    "Belief",
    "Bernoulli",
    "DetectionSensor",
    "Distribution",
    "Filter",
    "Grid",
    "GridFilter",
    "Hunt",
    "KalmanFilter",
    "Knob",
    "Learned",
    "Moves",
    "Ninja",
    "Normal",
    "Normal2D",
    "ParticleFilter",
    "PlainFilter",
    "PositionSensor",
    "RandomWalk",
    "RangeSensor",
    "Region",
    "Scenario",
    "Sensor",
    "SignalSensor",
    "Step",
    "Sweep",
    "Throw",
    "VonMises",
    "aim",
    "error_map",
    "information",
    "information_map",
    "interact",
    "learn",
    "lessons",
    "main",
    "replay",
    "run",
    "smooth",
    "sweep",
]
