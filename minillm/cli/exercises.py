"""`minillm exercises`: writes the empty pieces."""

import shlex
from argparse import Namespace

from ..errors import InputError
from ..specification import FOLDER


def run(args: Namespace) -> None:
    if args.file.suffix != ".py":
        raise InputError(f"{args.file}: the exercises are Python, so name a .py file")
    option = shlex.quote(f"--mine={args.file.as_posix()}")
    sheet = (FOLDER / "mine" / "exercises.py").read_text(encoding="utf-8")
    try:
        with args.file.open("x", encoding="utf-8") as file:
            file.write(sheet.replace("--mine=THIS_FILE.py", option))
    except FileExistsError:
        raise InputError(f"{args.file} exists already, and is left as it is; choose another name") from None
    print(f"Wrote {args.file}. Fill in a piece, then run: minillm spec {option}")
