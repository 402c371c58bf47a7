"""How the layers are put together. Each law reads the operations of one call, so names and classes do not matter."""

import torch

from ...probe import sublayers
from ...probe.graph import FUSED_NORMS
from ..anatomy import Anatomy
from ..diagnosis import structure
from ..law import Broken, Doubtful, Findings, NotChecked, law
from ..subject import Subject


@law("residuals")
def a_path_bypasses_each_sublayer(model: Subject) -> Findings:
    """Without it a deep stack forgets its input, and the loss stalls at that of guessing common tokens."""
    anatomy = Anatomy.of(model)
    if anatomy.recurrent or not anatomy.layers:
        raise NotChecked("the model is no transformer")
    if total := structure.sum_of_a_normalised_input(anatomy.graph):
        cause = "x = norm(x) overwrites the block's input. Write x + f(norm(x))."
        yield Doubtful("the residual path carries the normalised input, not the input", total.location, cause=cause)
    found = list(structure.sublayers_of(anatomy))
    for sublayer in found:
        if not sublayer.is_bypassed:
            is_a_block = any(map(anatomy.graph.is_norm, anatomy.graph.operations)) or len(anatomy.layers) > 1
            cause = "the sum is missing, or adds something else than this sublayer's own input."
            raise (Broken if is_a_block else Doubtful)(
                f"no path leads round {sublayer.kind}", sublayer.end, cause=cause
            )
    return f"one leads round each of {len(found)} sublayers"


@law("activations")
def a_widening_layer_does_not_feed_another_directly(model: Subject) -> str:
    """Two matrices in a row are one matrix, however wide the middle. Narrowing first is a low-rank layer, and fine."""
    graph = Anatomy.of(model).graph
    widening = [op for op in graph.operations if graph.is_projection(op) and graph.growth(op) > 1]
    if not (widening := [operation for operation in widening if operation is not graph.origin(graph.output)]):
        raise NotChecked("no hidden layer widens its input")
    for first in widening:
        if second := structure.sole_reader(graph, first):
            is_feed_forward = (first, second) in sublayers.feed_forwards(graph)
            cause = "the activation is missing, or its result is dropped."
            raise (Broken if is_feed_forward else Doubtful)(
                "two linear layers act as one", second.location, cause=cause
            )
    return f"something stands behind each of {len(widening)} widening layers"


@law("norms", follows_from=("finite",))
def a_norm_ignores_the_scale_of_its_input(model: Subject) -> Findings:
    """That is all that it is for. One that divides by the variance still gives plausible numbers."""
    graph = Anatomy.of(model).graph
    fused = {op.location: op for op in graph.operations if op.name in FUSED_NORMS}
    norms = [*([operation] for operation in fused.values()), *graph.written_norms.values()]
    if not norms:
        raise NotChecked("no norm was found")
    if step := next((op for operations in norms for op in operations if structure.is_unbiased(op)), None):
        cause = "that is torch's default for var() and std(). Pass correction=0."
        yield Doubtful("a norm's variance divides by n - 1, where LayerNorm's divides by n", step.location, cause=cause)
    if structure.lacks_a_final_norm(Anatomy.of(model)):
        cause = "pre-norm blocks leave their sum unnormalised, so it grows with depth."
        head = graph.origin(graph.output).location
        yield Doubtful("no norm stands between the last block and the output layer", head, cause=cause)
    for operations in norms:
        if change := structure.change_with_scale(model, graph, operations):
            cause = "it divides by something else than the root of the variance or mean square, or epsilon is large."
            message = f"an input three times as large changes a norm's output by {change:.2g}"
            raise Broken(message, structure.division_in(operations).location, cause=cause)
    return "an input three times as large gives the same output"


@law("attention", follows_from=("causal", "rows", "deterministic", "finite"))
def attention_weights_sum_to_one_over_the_keys(model: Subject) -> str:
    """The output is an average of the values. A softmax along another axis runs just as well."""
    anatomy = Anatomy.of(model)
    if not anatomy.attentions:
        raise NotChecked("no attention was found")
    for attention in anatomy.attentions:
        low, high = map(float, attention.totals.aminmax())
        if high > 1.05 or 0.999 * high < low < 0.95:  # a sink, or an empty row, takes a share that varies
            is_scaled = 0.999 * high < low and not (attention.weights == 1).all()
            cause = "the scale comes after the softmax." if is_scaled else "the softmax does not run along the keys."
            raise Broken(f"a query's weights sum to {high:.3g}", attention.softmax.location, cause=cause)
    return f"in {len(anatomy.attentions)} attentions"


@law("heads", follows_from=("causal", "past", "sharing", "gradients", "zero gradients"))
def the_heads_of_a_layer_differ(model: Subject) -> str:
    """Heads that always choose alike cost as much as several, and do the work of one."""
    anatomy = Anatomy.of(model)
    layers = [layer for layer in anatomy.layers if all(map(anatomy.is_among_the_ids, layer))]
    if not (layers := [layer for layer in layers if len(anatomy.maps(layer)) > anatomy.rows]):
        raise NotChecked("no attention has several heads")
    for layer in layers:
        maps = anatomy.maps(layer)
        if len(torch.unique(maps.cpu().float(), dim=0)) <= anatomy.rows:
            message = f"all {len(maps) // anatomy.rows} heads have the same attention weights"
            cause = "they share their queries and keys, or their scores are summed or ignored."
            raise Broken(message, layer[0].softmax.location, cause=cause)
    return f"in {len(layers)} layers"


@law("groups")
def query_heads_that_share_a_key_head_are_neighbours(model: Subject) -> str:
    """Only a warning: either order learns as well, but torch and published checkpoints expect 0 0 1 1, not 0 1 0 1."""
    anatomy = Anatomy.of(model)
    for each in anatomy.attentions:
        if product := structure.sum_over_a_group(anatomy.graph, each):
            message = "the scores of a group's query heads are added up, so they act as one head"
            raise Doubtful(message, product.location, cause="the group's axis is missing from the einsum's result.")
    orders = [(each, structure.order_of_groups(each)) for each in anatomy.attentions]
    if not (orders := [(attention, order) for attention, order in orders if order]):
        raise NotChecked("no key head is repeated")
    for attention, order in orders:
        if order != sorted(order):
            message = f"the query heads read the value heads {' '.join(map(str, order[:8]))}"
            cause = "repeat() stands for repeat_interleave(). That matters only for weights from elsewhere."
            raise Doubtful(message, structure.repetition(attention).location, cause=cause)
    return "as in torch's own grouped attention"
