"""Second opinions: slow, plain versions that borrow a model's weights but none of its code.

What needs float64 runs on the CPU, as some GPUs have none.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


def attention_by_loop(q, k, v):
    """One query at a time, in float64. There is no mask: a query is only ever handed the keys up to its own."""
    q, k, v = q.cpu().double(), k.cpu().double(), v.cpu().double()
    T, S, D = q.size(2), k.size(2), q.size(3)
    rows = []
    for t in range(T):
        visible = S - T + t + 1
        scores = (q[:, :, t, None] * k[:, :, :visible]).sum(-1) / math.sqrt(D)
        rows.append((scores.softmax(-1)[..., None] * v[:, :, :visible]).sum(2))
    return torch.stack(rows, dim=2)


def future(x):
    """For torch's layers, True forbids."""
    places = torch.arange(x.size(1), device=x.device)
    return places[None, :] > places[:, None]


def torch_attention(ours, heads):
    """torch's own multi-head attention, holding our weights."""
    theirs = nn.MultiheadAttention(ours.query.in_features, heads, bias=False, batch_first=True)
    theirs.in_proj_weight = nn.Parameter(torch.cat([ours.query.weight, ours.key.weight, ours.value.weight]))
    theirs.out_proj.weight = ours.output.weight
    return theirs


def torch_block(ours, x, heads, norm):
    """torch's own transformer layer, holding our weights, applied to x."""
    theirs = nn.TransformerEncoderLayer(x.size(-1), heads, 1, dropout=0, batch_first=True, norm_first=norm == "pre")
    theirs.self_attn = torch_attention(ours.attention, heads)
    theirs.linear1, theirs.linear2 = ours.feed_forward.expand, ours.feed_forward.output
    theirs.norm1, theirs.norm2 = ours.attention_norm, ours.feed_forward_norm
    return theirs(x, future(x))


def gru_by_loop(gru, inputs, state):
    """The GRU's equations, a step and a layer at a time: (B, T, *) and (L, B, H) -> (B, T, H) and (L, B, H)."""
    state, outputs = list(state), []
    for x in inputs.unbind(1):
        for layer, (input_weight, state_weight, input_bias, state_bias) in enumerate(gru.all_weights):
            x_reset, x_keep, x_new = F.linear(x, input_weight, input_bias).chunk(3, -1)
            h_reset, h_keep, h_new = F.linear(state[layer], state_weight, state_bias).chunk(3, -1)
            reset, keep = (x_reset + h_reset).sigmoid(), (x_keep + h_keep).sigmoid()
            x = state[layer] = keep * state[layer] + (1 - keep) * (x_new + reset * h_new).tanh()
        outputs.append(x)
    return torch.stack(outputs, 1), torch.stack(state)


def losses_by_hand(logits, labels):
    """Minus the log-probability of each label that is a token."""
    logits = logits.cpu().double()
    log_probabilities = logits - logits.logsumexp(-1, keepdim=True)
    places = [(b, t, label) for b, row in enumerate(labels.tolist()) for t, label in enumerate(row) if label >= 0]
    return -torch.stack([log_probabilities[place] for place in places])


def greedy_by_loop(model, ids, steps):
    """No cache: the whole window is read again for every token."""
    for _ in range(steps):
        logits = model(ids[:, -model.config.context :])
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
    return ids


def rotated_by_loop(x, start=0):
    """Each pair of features is a point in a plane, turned with the schoolbook rotation matrix."""
    T, D = x.shape[-2:]
    x, turned = x.cpu().double(), torch.empty(x.shape, dtype=torch.float64)
    for t in range(T):
        for i in range(0, D, 2):
            angle = (start + t) / 1000 ** (i / D)
            cos, sin = math.cos(angle), math.sin(angle)
            turned[..., t, i : i + 2] = x[..., t, i : i + 2] @ x.new_tensor([[cos, sin], [-sin, cos]])
    return turned
