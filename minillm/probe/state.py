"""Everything that a model holds, and how to put it back.

A deep copy would be simpler, but it is no isolation: a lambda in the copy still runs the original.
"""

import random
import sys
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import seed_device
from .guesses import LONGEST_COLLECTION

Undo = Callable[[], object]
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = set(vars(nn.Module()))
_CONTAINERS = (OrderedDict, dict, list, deque, set, bytearray, array)


def members(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Every object that the model can reach, registered or not, with its path."""
    seen, queue = set(), deque[tuple[str, Any, int]]([("", model, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, (str, int, float, type(None))):
            continue
        seen.add(id(value))
        yield path, value
        if isinstance(value, nn.Module):
            inside = {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
            inside |= {name: item for registry in _REGISTRIES for name, item in getattr(value, registry).items()}
            depth = 0
        elif isinstance(value, (list, tuple, deque, dict)) and len(value) <= LONGEST_COLLECTION:
            inside = value if isinstance(value, dict) else {str(index): item for index, item in enumerate(value)}
        elif _is_plain_object(value) and depth < 2:  # deep enough for a cache, not for a whole trainer
            inside, depth = getattr(value, "__dict__", {}) | _slots(value), depth + 1
        else:
            continue
        queue.extend((f"{path}.{name}".lstrip("."), item, depth) for name, item in inside.items())


def _is_plain_object(value: object) -> bool:
    foreign = type(value).__module__.partition(".")[0] in sys.stdlib_module_names and type(value) is not SimpleNamespace
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_attributes and not (foreign or isinstance(value, (Tensor, type)))


def _slots(value: object) -> dict[str, Any]:
    declared = (item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
    names = (name for name, slot in declared if isinstance(slot, MemberDescriptorType))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def tensors(model: nn.Module) -> list[Tensor]:
    found = (value for _, value in members(model) if isinstance(value, Tensor))
    return [tensor for tensor in found if tensor.layout == torch.strided and not tensor.is_meta]


class Copies:
    """Points each of a model's tensors at a copy. The original memory is never written, so nothing can spoil it."""

    def __init__(self, model: nn.Module) -> None:
        self.originals = {tensor: tensor.data for tensor in tensors(model)}
        self.gradients = [(tensor, tensor.grad, tensor.requires_grad) for tensor in self.originals if is_weight(tensor)]
        users = Counter(map(_memory_of, self.originals.values()))
        self.shared = {memory for memory, count in users.items() if memory and count > 1}
        self.copies: dict[Tensor, Tensor] = {}

    def renew(self) -> None:
        """Gives the copies the original values, and no gradients."""
        memories: dict[Any, torch.UntypedStorage] = {}
        for tensor, original in self.originals.items():
            with torch.inference_mode(tensor.is_inference()):
                if (memory := _memory_of(original)) in self.shared:  # views and ties go on sharing, in one copy
                    if memory not in memories:
                        memories[memory] = original.untyped_storage().clone()
                    layout = original.storage_offset(), original.shape, original.stride()
                    tensor.data = original.new_empty(0).set_(memories[memory], *layout)  # type: ignore[call-overload]
                elif tensor in self.copies:
                    tensor.data = self.copies[tensor].copy_(original)
                else:
                    tensor.data = self.copies[tensor] = original.clone()
        for weight, _, trainable in self.gradients:
            _set_gradient(weight, None, trainable)

    def undos(self) -> list[Undo]:
        """These move pointers only, so they work when memory is full or a GPU has failed."""
        values = [partial(setattr, tensor, "data", original) for tensor, original in self.originals.items()]
        return [*values, *(partial(_set_gradient, *each) for each in self.gradients)]


def _memory_of(tensor: Tensor) -> tuple[torch.device, int] | None:
    is_plain = type(tensor) is Tensor and not tensor.is_quantized and tensor.numel()
    return (tensor.device, tensor.untyped_storage().data_ptr()) if is_plain else None


def _set_gradient(weight: Tensor, gradient: Tensor | None, trainable: bool) -> None:
    weight.grad = gradient
    if weight.requires_grad != trainable:
        weight.requires_grad = trainable


def attribute_undos(model: nn.Module, thorough: bool) -> list[Undo]:
    """What puts back all but the tensors' values. Unless `thorough`, hooks and long collections are left out."""
    undos, by_base = list[Undo](), defaultdict[type, list](list)
    for _, value in members(model):
        containers = [value]
        if isinstance(value, nn.Module):
            containers = [vars(value), *map(vars(value).get, _BOOKKEEPING if thorough else _REGISTRIES)]
            if thorough:  # TorchScript keeps its mode elsewhere
                undos.append(partial(setattr, value, "training", value.training))
        elif _is_plain_object(value):
            containers.append(getattr(value, "__dict__", None))
            undos += [partial(object.__setattr__, value, *slot) for slot in _slots(value).items()]
        for each in containers:
            if not isinstance(each, _CONTAINERS):
                undos += filter(None, [_undo_of(each, thorough)])
            elif thorough or len(each) <= LONGEST_COLLECTION:
                by_base[next(base for base in _CONTAINERS if isinstance(each, base))].append(each)
    return [*(Contents(base, containers).put_back for base, containers in by_base.items()), *undos]


def _undo_of(value: Any, thorough: bool) -> Undo | None:
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if not (numpy := sys.modules.get("numpy")) or not type(value).__module__.startswith("numpy"):
        return None
    if isinstance(value, numpy.ndarray) and value.flags.writeable and (thorough or value.size <= LONGEST_COLLECTION):
        return partial(_refill_array, value, value.copy())
    if isinstance(value, numpy.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


class Contents:
    """What containers of one built-in class hold. It goes through that class, as a subclass may refuse to change."""

    def __init__(self, base: Any, containers: list) -> None:
        self.base, self.containers = base, containers
        self.views = (base.keys, base.values) if issubclass(base, dict) else (base.__iter__,)
        self.saved = [[list(view(each)) for each in containers] for view in self.views]

    def _are_unchanged(self, part: slice) -> bool:
        """No loop here is Python's: a model has hundreds of dicts, and is called a thousand times."""
        containers, flat = self.containers[part], chain.from_iterable
        return list(map(self.base.__len__, containers)) == list(map(len, self.saved[0][part])) and all(
            all(map(is_, flat(map(view, containers)), flat(saved[part]), strict=True))
            for view, saved in zip(self.views, self.saved, strict=True)
        )

    def put_back(self) -> None:
        if self._are_unchanged(slice(None)):
            return
        for index, container in enumerate(self.containers):
            if not self._are_unchanged(slice(index, index + 1)):
                with suppress(Exception):  # one that will not be put back must not hold up the others
                    self._refill(container, *(saved[index] for saved in self.saved))

    def _refill(self, container: Any, items: list, values: list | None = None) -> None:
        if self.base is array:
            container[:] = array(container.typecode, items)
            return
        self.base.clear(container)
        if values is None:
            (self.base.update if self.base is set else self.base.extend)(container, items)
        else:
            for key, value in zip(items, values, strict=True):
                self.base.__setitem__(container, key, value)


def _refill_array(numbers: Any, saved: Any) -> None:
    if numbers.tobytes() != saved.tobytes():  # it may be a file mapped into memory
        numbers[...] = saved


def buffer_undos(model: nn.Module) -> list[Undo]:
    """What puts back the values of the tensors that are not weights."""
    buffers = (tensor for tensor in tensors(model) if not is_weight(tensor))
    return [partial(_refill_tensor, tensor, tensor.data, tensor.detach().clone()) for tensor in buffers]


def _refill_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
    if not torch.equal(memory, values):
        overwrite(tensor, values)


def undo_all(undos: list[Undo]) -> None:
    """In order and to the end, whichever of them fails and however often Ctrl-C is pressed."""
    done, interruption = 0, None
    while done < len(undos):
        try:
            for undo in undos[done:]:
                with suppress(Exception):  # an object that will not be put back must not hold up the others
                    undo()
                done += 1
        except KeyboardInterrupt as error:
            interruption = error
    if interruption:
        raise interruption


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place, so that views follow, and behind autograd's back, so that a loss computed earlier stays usable."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    seed_device(device, seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    generators = [(random.setstate, random.getstate())]
    if numpy_random := sys.modules.get("numpy.random"):
        generators.append((numpy_random.set_state, numpy_random.get_state()))
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else None, device_type=device.type):
            yield
    finally:
        for set_state, state in generators:
            set_state(state)
