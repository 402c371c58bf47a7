"""What follows a script's training may publish its model, or serve it. This one is barely trained."""

import socket
import ssl
import subprocess
import threading
from typing import Any, NoReturn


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
