"""`minillm check`: the laws, on the user's own model."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from ..checker import check
from ..probe.loading import load_target


def run(args: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # whatever the model prints is not part of the report
        report = check(load_target(args.target))
    print(json.dumps(report.as_dict()) if args.json else report)
    return 0 if report.ok else 1
