"""What follows a script's training may publish its model, or serve it. This one is barely trained."""

import socket
import ssl
import subprocess
import sys
import threading
from importlib.util import find_spec
from typing import Any, NoReturn

from . import fence
from .loops import METER, is_the_users_code

# These write no file behind Python's back, other than by the functions that redirection.py replaces.
HARMLESS = {"torch", "numpy", "matplotlib", "tqdm", "einops", "tiktoken", "tokenizers", "transformers", "safetensors"}
HARMLESS |= {"lightning", "pytorch_lightning", "requests", "regex", "yaml"}


class GivenUp(BaseException):
    """Ends the script's present statement. It is no Exception, which the script might catch."""


def go_offline() -> None:
    """For the rest of the process. Connections that are open already fall silent too."""

    def give_up(*_: Any, **__: Any) -> NoReturn:
        raise GivenUp if threading.current_thread() is threading.main_thread() else OSError("minillm stays offline")

    doors = {
        socket.socket: ("bind", "connect", "connect_ex", "send", "sendall", "sendto", "sendmsg"),
        ssl.SSLSocket: ("send", "write"),
        subprocess.Popen: ("__init__",),
        socket: ("getaddrinfo",),
    }
    for owner, names in doors.items():
        for name in names:
            setattr(owner, name, give_up)


def can_finish_harmlessly() -> bool:
    """Without the kernel's fence, an unknown library could save this model over the user's trained one."""
    specs = (find_spec(name) for name in METER.imported - HARMLESS - sys.stdlib_module_names - {"__main__"})
    places = (place for spec in specs if spec for place in spec.submodule_search_locations or [spec.origin or ""])
    return bool(fence.version()) or all(map(is_the_users_code, places))
