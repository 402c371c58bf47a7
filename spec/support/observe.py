"""Looking at a model or its data from outside."""

import torch


def inputs_of(module):
    """A list that gains the module's first argument at each call."""
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    return seen


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


def matrices_of(module):
    """Not stacks of biases, which have only one long axis."""
    return [weight for weight in module.parameters() if sum(size > 4 for size in weight.shape) > 1]


def decoder_input_widths(seq2seq, V, E, H):
    """Of the GRU and of the output layer, from the sizes of the matrices, however they are cut up or joined."""
    by_token = sum(weight.numel() for weight in matrices_of(seq2seq) if V in weight.shape)
    in_gates = sum(weight.numel() for weight in matrices_of(seq2seq)) - by_token
    beside_the_decoders_input = (E + H) + H  # the encoder's input and state, and the decoder's state
    return in_gates / (3 * H) - beside_the_decoders_input, by_token / V - 2 * E  # two of those are token tables


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def gradients_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def whole(examples, epoch=0):
    """All the examples as one batch."""
    return examples.batch(torch.arange(len(examples)), epoch)
