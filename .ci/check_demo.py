"""Check the standard output and standard error of `megamorph demo --json`, which are saved in the two named files."""

import json
import re
import sys
from pathlib import Path

output, log = (Path(argument).read_text() for argument in sys.argv[1:])
summary = json.loads(output)

assert summary["models"]["diagnosis"]["metrics"]["auc"] > 0.85, "The planted atrophy was not detected."
assert Path(summary["report"]).stat().st_size > 0, "The report is empty."
assert not re.search(r"\wWarning\b|Traceback", log), f"Python printed a warning:\n{log}"
