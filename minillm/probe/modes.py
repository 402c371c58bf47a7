"""Changes to how torch's operations behave while a model is probed."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout, torch.dropout}
_WITH_DROPOUT = {F.scaled_dot_product_attention, F.multi_head_attention_forward, torch.lstm, torch.gru}
_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16}
_COARSE = {torch.float32, torch.float16, torch.bfloat16}
_INDICES = {"index", "indices", "target", "repeats", "offsets"}  # as torch's schemas name them
_ASSERTING = {"multinomial", "bernoulli", "binary_cross_entropy", "_assert_async"}  # these check their floats


class Watched(TorchFunctionMode):
    """Changes nothing. But code that would go behind torch's back for speed stays in sight under any mode."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class NoDropout(TorchFunctionMode):
    """A seed cannot do this: in a mixture of experts, later tokens shift the earlier draws."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and args and not _holds_a_mask(args[0]):
            return args[0]
        if func in _WITH_DROPOUT:  # the rate is their only positional float
            args = tuple(0.0 if isinstance(argument, float) else argument for argument in args)
            kwargs = {name: 0.0 if name == "dropout_p" else value for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _holds_a_mask(scores: Tensor) -> bool:
    """Dropout before the softmax knocks holes in the mask. That is a leak, so it is left on."""
    return scores.dim() > 1 and scores.size(-1) == scores.size(-2) > 1 and bool((scores[..., 0, -1] < -100).all())


class AllFloat64(TorchFunctionMode):
    """A model that casts as it goes would round a small leak away."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in _COARSE else value

        if func is Tensor.view:  # there, a dtype reads the same bits in another way
            return func(*args, **kwargs or {})
        keywords = {name: widened(value) for name, value in (kwargs or {}).items()}
        return (Tensor.double if func in _CASTS else func)(*map(widened, args), **keywords)


class Primitives(TorchDispatchMode):
    """Hands each of torch's primitive operations to `run`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch._dynamo, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):  # it holds others, as torch.cond does
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # there, `linear` and the like arrive in one piece
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return self.run(func, args, kwargs)

    @abstractmethod
    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any: ...


class CheckedIndices(Primitives):
    """Rehearses on the CPU each operation that takes an index, so that a bad one raises there.

    A GPU answers it with an assert that ends its whole context, and with that every weight that was not saved.
    """

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        takes_index = any(each.name in _INDICES and "Tensor" in str(each.type) for each in func._schema.arguments)
        first = args[0] if args else None
        is_remote = isinstance(first, Tensor) and first.layout == torch.strided and not (first.is_cpu or first.is_meta)
        is_dense_lookup = func.namespace == "aten" and "backward" not in name and "sparse" not in name
        if is_remote and is_dense_lookup and (name in _ASSERTING or takes_index):
            with torch.random.fork_rng(devices=[]):
                keywords = {key: _on_cpu(value, name) for key, value in kwargs.items() if key != "generator"}
                func(*_on_cpu(args, name), **keywords)
        return func(*args, **kwargs)


def _on_cpu(value: Any, operation: str) -> Any:
    """Of a table that is only looked into, the shape is enough."""
    if isinstance(value, (list, tuple)):
        return [_on_cpu(item, operation) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point() and operation not in _ASSERTING:
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return value.to("cpu", copy=True)
