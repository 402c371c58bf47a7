"""Second opinions: torch's own layers, holding a model's weights but none of its code."""

import torch
from torch import nn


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
