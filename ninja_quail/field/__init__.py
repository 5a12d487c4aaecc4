"""Localization and tracking of a real target from a file of field measurements.

The measurements are bearings, ranges, arrival times (TDOA), signal strengths (RSSI) or positions.
`locate` estimates a position for each fix, and `track` smooths a trajectory over epochs. Both take
the fields of `Settings` as keywords, and return `Results` with one `Estimate` per fix or epoch.
They need the extra "field": pip install ".[field]".

Data flows from `readers` (file to dataset) through `estimation` (dataset to estimates) to `writers`
(tables, GeoJSON and maps). `geometry` provides coordinate systems and the polygonal domain.

Terms
-----
station : the position from which a measurement is taken, such as a tower or a microphone
fix : a group of measurements of a stationary target
epoch : the measurements of a track that have the same time
trial : a fix or epoch whose true position is known, used for calibration
"""

from .estimation.estimate import Estimate
from .locating import locate
from .settings import Settings
from .tracking import track
from .writers.results import Results, validate_output

__all__ = ["Estimate", "Results", "Settings", "locate", "track", "validate_output"]
