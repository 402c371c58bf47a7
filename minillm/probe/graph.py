"""The operations of one call as a graph of activations: the floats that descend from the ids and lead to the logits."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from torch import Tensor, nn

from .operations import REARRANGING, Operation, tensors_in

PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
PROJECTIONS = PRODUCTS | {"linear", "addmm", "mm", "conv1d"}
FUSED_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
RECURRENT = {"gru", "lstm", "rnn_tanh", "rnn_relu", "gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell"}
FUSED_NORMS = {"layer_norm", "rms_norm"}
ADDITIONS = {"add", "iadd", "radd"}
MOMENTS = {"mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_norm", "linalg_vector_norm", "sum"}
_TAKE_ONLY_A_FORM = {"to", "type_as", "view_as", "expand_as", "reshape_as"}  # from their second tensor


class Graph:
    def __init__(self, operations: list[Operation]) -> None:
        self.output, descend = operations[-1], set[Operation]()
        for operation in operations:
            is_given = not (operation.location or operation.parents or _is_real(operation.outputs[0]))  # ids, by us
            if is_given or descend.intersection(_carriers(operation)):
                descend.add(operation)
        floats = {operation for operation in descend if any(map(_is_real, operation.outputs))}
        self._inputs: dict[Operation, list[Operation]] = {}
        for operation in filter(floats.__contains__, operations):
            parents = (self._before_idle(parent) for parent in _carriers(operation) if parent in floats)
            self._inputs[operation] = list(dict.fromkeys(parents))
        self.operations = self.before([self.output]) if self.output in floats else []
        self.users: dict[Operation, list[Operation]] = defaultdict(list)
        for operation in self.operations:
            for parent in self.inputs(operation):
                self.users[parent].append(operation)

    def _before_idle(self, operation: Operation) -> Operation:
        """A cast that changes nothing returns the very tensor, whose later readers have nothing to do with it."""
        is_idle = operation.name in REARRANGING and operation.args and operation.outputs[0] is operation.args[0]
        return next(iter(self.inputs(operation)), operation) if is_idle else operation

    def inputs(self, operation: Operation) -> list[Operation]:
        return self._inputs.get(operation, [])

    def before(self, ends: Iterable[Operation], through: Callable[[Operation], object] = bool) -> list[Operation]:
        """The ends and all that feeds them by way of operations that satisfy `through`, earliest first."""
        found = set(stack := list(ends))
        while stack:
            fresh = [parent for parent in self.inputs(stack.pop()) if parent not in found and through(parent)]
            found.update(fresh)
            stack += fresh
        return sorted(found, key=lambda operation: operation.index)

    def nearest(self, end: Operation, wanted: Callable[[Operation], object]) -> list[Operation]:
        """The first wanted operation on each way back from the end."""
        between = self.before([end], lambda operation: not wanted(operation))
        found = {parent for operation in between for parent in self.inputs(operation) if wanted(parent)}
        return sorted(found, key=lambda operation: operation.index)

    def origin(self, operation: Operation) -> Operation:
        """What computed its numbers, before they were only moved about or given a bias."""
        while operation.name in REARRANGING | ADDITIONS and len(self.inputs(operation)) == 1:
            operation = self.inputs(operation)[0]
        return operation

    def given(self, operation: Operation) -> Tensor:
        """Its first argument that is an activation, with the values that it had then."""
        parent = self.inputs(operation)[0]
        pairs = zip(parent.outputs, parent.values or parent.outputs, strict=True)
        return next(value for output, value in pairs if operation.uses(output))

    def is_projection(self, operation: Operation) -> bool:
        """A product of one activation with weights."""
        matrices = [x for x in operation.inputs if x.dim() > 1]
        reads = [x for x in matrices if any(x is y for parent in self.inputs(operation) for y in parent.outputs)]
        return operation.name in PROJECTIONS and len(reads) == 1 and len(matrices) > 1

    def is_mixing(self, operation: Operation) -> bool:
        """A product of activations."""
        is_product = operation.name in PRODUCTS and bool(self.inputs(operation)) and not self.is_projection(operation)
        return is_product or operation.name in FUSED_ATTENTION

    def is_layer(self, operation: Operation) -> bool:
        return operation.name in PROJECTIONS | FUSED_ATTENTION | RECURRENT

    def growth(self, projection: Operation) -> float:
        """How many times wider it makes a token."""
        return projection.outputs[0].numel() / max(1, self.given(projection).numel())

    @cached_property
    def written_norms(self) -> dict[nn.Module, list[Operation]]:
        """Modules without a matrix or a softmax that take a mean or the like, and keep their input's shape."""
        own = defaultdict(list)
        for operation in self.operations:
            if operation.module is not None and self.inputs(operation):
                own[operation.module].append(operation)
        return {module: operations for module, operations in own.items() if self._is_norm(module, operations)}

    def _is_norm(self, module: nn.Module, operations: list[Operation]) -> bool:
        names, weights = {operation.name for operation in operations}, list(module.parameters())
        holds_a_gain = bool(weights) and all(weight.squeeze().dim() <= 1 for weight in weights)
        is_simple = names.isdisjoint({"exp", "softmax", *PROJECTIONS, *FUSED_NORMS}) and not list(module.children())
        keeps_shape = self.given(operations[0]).shape == operations[-1].outputs[0].shape
        is_meant = holds_a_gain or "norm" in type(module).__name__.lower()
        return is_meant and is_simple and keeps_shape and bool(names & MOMENTS)

    def is_norm(self, operation: Operation) -> bool:
        return operation.name in FUSED_NORMS or operation.module in self.written_norms

    def is_normalised(self, operation: Operation) -> bool:
        """Whether only norms read it, as they do a post-norm block's sum."""
        return bool(self.users[operation]) and all(map(self.is_norm, self.users[operation]))

    @cached_property
    def sums(self) -> set[Operation]:
        """Where two activations are added that have been through different layers: the residual sums."""
        latest: dict[Operation, int] = {}
        for operation in self.operations:
            earlier = [latest[parent] for parent in self.inputs(operation)]
            latest[operation] = operation.index if self.is_layer(operation) else max(earlier, default=-1)
        meetings = (op for op in self.operations if len({latest[parent] for parent in self.inputs(op)}) > 1)
        return {operation for operation in meetings if operation.name in ADDITIONS}


def state_given(arguments: tuple) -> Tensor:
    """To a recurrent operation. An LSTM's comes in a pair, and a packed input has its sizes before it."""
    return next(x for x in tensors_in(arguments[1:]) if x.is_floating_point())


def is_carried(state: Tensor, ends: list[Tensor]) -> bool:
    """Whether it is one in which a recurrent layer ended. A packed batch puts its rows in another order."""
    if not state.any():
        return False
    numbers = state.detach().flatten().sort().values
    alike = (end.detach() for end in ends if end.shape == state.shape)
    return any(end.flatten().sort().values.equal(numbers) for end in alike)


def _carriers(operation: Operation) -> list[Operation]:
    """The parents whose numbers it reads."""
    if operation.reads_no_numbers:
        return []
    if operation.name in _TAKE_ONLY_A_FORM:
        return [parent for parent in operation.parents if any(operation.args[0] is x for x in parent.outputs)]
    return operation.parents


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
