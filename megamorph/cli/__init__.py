"""The command line, a thin layer over `megamorph.workflows`.

`--help` must start quickly, so no module here imports a numerical library at start-up.
"""

from megamorph.cli.app import main

__all__ = ["main"]
