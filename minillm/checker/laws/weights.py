"""Which weights learn, and which are one and the same."""

import re
from itertools import combinations

from torch import nn

from ...probe import guesses, weights
from .. import cases
from ..anatomy import Anatomy
from ..diagnosis import calls, structure
from ..diagnosis import weights as explain
from ..law import Doubtful, Findings, NotChecked, law
from ..subject import Subject


@law("registered")
def every_weight_is_registered(model: Subject) -> str:
    """A layer in a plain list runs, and even gets gradients, but the optimiser and the checkpoint never hear of it."""
    model.set(training=True)
    first, second = (weights.leaves(calls.training_outputs(model, model.example(seed), seed)) for seed in (0, 1))
    if not first:
        raise NotChecked("no weight asks for a gradient")
    # A tensor that is made afresh for each call, such as an initial state, is no weight.
    used = (first & second) | {leaf for leaf in first | second if isinstance(leaf, nn.Parameter)}
    if strays := used.difference(model.module.parameters()):
        raise explain.unregistered(model, strays)
    return f"all {len(used)} weights in use are in parameters()"


@law("gradients", follows_from=("registered",))
def every_weight_gets_a_gradient(model: Subject) -> str:
    """A weight that gets none stays random for ever. A gradient of zero is no fault: a key's bias always has one."""
    model.set(shaken=True, training=True)
    missing: dict = {weight: name for name, weight in model.module.named_parameters() if weight.requires_grad}
    if not missing:
        raise NotChecked("every weight is frozen")
    reached = []
    for seed, ids in enumerate(cases.varied_inputs(model)):  # experts, and layers skipped at random, need several
        reached.append(set(calls.backward(model, ids, seed)))
        missing = {weight: name for weight, name in missing.items() if weight not in reached[-1]}
        if not missing:
            return "every trainable weight gets one"
    optional = weights.optional(model.module, reached, model.profile.operations)
    if unexplained := {weight: name for weight, name in missing.items() if weight not in optional}:
        raise explain.unreached(model, unexplained)
    return f"every trainable weight gets one, but for {len(missing)} in experts that no token chose"


@law("zero gradients", follows_from=("causal", "rows", "past", "source", "finite", "gradients", "attention"))
def no_matrix_has_a_gradient_of_exactly_zero(model: Subject) -> str:
    """It is in use, but what it multiplies is always 0, or its result is. Part of a fused matrix may be idle too."""
    model.set(shaken=True, training=True)
    silent, reached = explain.Silence(model), []
    for seed, ids in enumerate(cases.varied_inputs(model)):
        reached.append(silent.note(calls.backward(model, ids, seed)))
        if not silent.parts():
            return "every matrix gets some"
    optional = weights.optional(model.module, reached, model.profile.operations)
    for weight, part in silent.parts():
        if weight not in optional:
            raise explain.silent(model, weight, part)
    return "every matrix gets some, but for experts that no token chose"


@law("ties")
def a_tie_is_one_parameter_and_not_a_copy(model: Subject) -> str:
    """A copy of the embedding looks tied until the first step of training."""
    table, operations = model.profile.table, model.profile.operations
    if table is None or not table.requires_grad:
        raise NotChecked("the model has no trainable embedding table")
    name = weights.path_of(model.module, table)
    if copy := next(weights.copies_of(model.module, table, operations), None):
        raise explain.copied_tie(model, copy, name)
    if step := weights.second_use(operations, table):
        if step.name in ("detach", "data"):
            raise explain.detached_tie(model, step, name)
        return f"the output layer uses {name} itself"
    if alias := weights.mistyped_tie(model.module, table):
        message = f"{alias} is a second name for the embedding, but the output layer keeps a matrix of its own"
        raise Doubtful(message, weights.defined_at(model.module, alias), cause="the tie is mistyped.")
    if setting := weights.asks_for_a_tie(model.module):
        raise Doubtful(f"{setting} is set, but the output layer does not use {name}", weights.tied_at(model.module))
    raise NotChecked("nothing is tied")


@law("sharing")
def each_layer_has_its_own_weights(model: Subject) -> str:
    """[block] * 6 is one block, six times. Only a warning: ALBERT shares its layers on purpose."""
    for names in weights.aliases(model.module).values():
        for first, second in combinations(names, 2):
            if re.sub(r"\d+", "", first) == re.sub(r"\d+", "", second):  # as in blocks.0.norm and blocks.1.norm
                location = weights.defined_at(model.module, re.split(r"\.\d", second)[0])
                cause = "one module is put in every layer. Build a new one for each."
                raise Doubtful(f"{first} and {second} are the same weight", location, cause=cause)
    if not model.profile.is_quantized and (norm := structure.norm_of_two_sublayers(Anatomy.of(model).graph)):
        cause = "one norm is built and called twice, so both have the same gain. Build one for each."
        raise Doubtful("one norm serves two sublayers", norm.location, cause=cause)
    return "no weight belongs to two layers"


@law("dropout")
def every_dropout_layer_is_applied_once(model: Subject) -> Findings:
    """One that is built and forgotten has no weight whose idleness could show it. Only warnings: it may be meant."""
    rates = {path: module.p for path, module in model.module.named_modules() if type(module) is nn.Dropout}
    if not any(rates.values()):
        drops = any("dropout" in operation.name for operation in model.profile.operations)
        for path, module in model.module.named_modules():
            if weights.is_a_single_recurrent_layer(module) and module.dropout and not drops:
                message = f"{path} has one layer, so its dropout does nothing, and the model has no other"
                raise Doubtful(message, weights.defined_at(model.module, path), cause="it stands only between layers.")
        raise NotChecked("the model has no dropout layer")
    if idle := [path for path, rate in rates.items() if rate and not weights.may_be_called(model.module, path)]:
        yield Doubtful(f"no `forward` applies {explain.some(idle)}", weights.defined_at(model.module, idle[0]))
    if (path := max(rates, key=rates.__getitem__)) and rates[path] > guesses.HIGHEST_DROPOUT:
        message, cause = f"{path} drops {rates[path]:.0%}", "the rate is taken for the share that is kept."
        yield Doubtful(message, weights.defined_at(model.module, path), cause=cause)
    operations = model.profile.operations
    if second := structure.second_dropout(operations):
        yield Doubtful("dropout is applied to what has just been through dropout", second.location)
    if last := structure.dropout_of_the_logits(operations):
        yield Doubtful("dropout is applied to the logits, so it may zero the right token's", last.location)
    return "each is named in a `forward`"
