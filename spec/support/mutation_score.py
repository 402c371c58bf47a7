"""Fails unless 95% of the mutants were killed. Run it after `mutmut run` and `mutmut export-cicd-stats`."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    counts = json.loads(Path("mutants/mutmut-cicd-stats.json").read_text(encoding="utf-8"))
    score = counts["killed"] / counts["total"]  # a time-out is not a kill: a busy machine can cause one
    print(f"{score:.1%} killed:", ", ".join(f"{count} {name}" for name, count in counts.items() if count))
    sys.exit(0 if score >= 0.95 else "below 95%: list the survivors with `mutmut results`")
