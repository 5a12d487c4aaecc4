"""Import the scripts in a clone's top-level `scenarios/` directory as `ninja_quail.scenarios`.

A clone shadows the installed package when it is the working directory. A wheel contains the
scripts themselves instead of this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "scenarios")]
