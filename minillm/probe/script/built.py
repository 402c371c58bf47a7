"""Notes each module that a script builds, and those that it loads a checkpoint into."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_submodule
from torch.nn.modules.module import register_module_parameter_registration_hook as on_parameter

from .variables import assignments_from


@dataclass(frozen=True)
class Load:
    """A checkpoint went into the module while a line waited to assign to this name."""

    module: nn.Module
    scope: Mapping[str, Any]
    name: str
    place: str


@dataclass
class Built:
    modules: dict[nn.Module, None] = field(default_factory=dict)  # in order
    loaded: set[nn.Module] = field(default_factory=set)

    @contextmanager
    def noting(self, is_in_forward: Callable[[], bool], loads: Callable[[], list[Load]]) -> Iterator[None]:
        load = nn.Module.load_state_dict

        def note(parent: nn.Module, *_: Any) -> None:
            if not is_in_forward():  # one built there lasts for one call
                self.modules[parent] = None

        def load_and_note(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.loaded.update(module.modules())
            loads().extend(Load(module, *each) for each in assignments_from(sys._getframe()))
            return load(module, *args, **kwargs)

        with on_submodule(note), on_parameter(note), patch.object(nn.Module, "load_state_dict", load_and_note):
            yield
