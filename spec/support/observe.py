"""Looking at a model or its data from outside."""

import torch


def inputs_of(module):
    """A list that gains the module's first argument at each call."""
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    return seen


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def gradients_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def whole(examples, epoch=0):
    """All the examples as one batch."""
    return examples.batch(torch.arange(len(examples)), epoch)
