"""pytsm's attention and its peers as calls to time.

A peer needs padded batches, so it runs once on each way of bucketing the rows by length. The
buckets are cut outside the timing. A call's name is "peer/bucketing", and the quickest one counts.
"""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.padded_hitanet import padded_hitanet, visits
from pytsm.nn import TimeAwareAttention
from pytsm.ops import ragged_attention
from pytsm.timing import stepper

HEADS = 4


def bucketings(lengths):
    """{name: the rows of each bucket}. In a bucket, lengths differ by at most some factor."""
    lengths, found = np.array(lengths), {}
    for factor in (np.inf, 4, 2):
        levels = np.floor(np.log(lengths.max() / lengths) / np.log(factor))
        buckets = [np.flatnonzero(levels == level) for level in np.unique(levels)]
        if all(len(buckets) != len(other) for other in found.values()):
            found[f"within {factor}x"] = buckets
    return found


def bucketed(name, make_call, lengths, *padded):
    """A peer's calls. ``make_call`` gets a bucket's part of each tensor, and its lengths."""

    def call_for(rows):
        kept = torch.tensor(lengths)[rows]
        parts = [t.detach()[rows, : kept.max()].requires_grad_(t.requires_grad) for t in padded]
        return make_call(*parts, kept)

    def in_turn(calls):
        return lambda: [call() for call in calls]

    return {
        f"{name}/{way}": in_turn([call_for(rows) for rows in buckets])
        for way, buckets in bucketings(lengths).items()
    }


def padding_of(lengths):
    """Bool [B,T], or None if no row is padded, which lets torch take its quickest path."""
    padding = torch.arange(lengths.max()) >= lengths[:, None]
    return padding if padding.any() else None


def torch_layer(width, train):
    layer = torch.nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True)
    return layer.train(train)


def layer_calls(lengths, width, train):
    """``TimeAwareAttention`` beside torch's transformer layer, and beside itself in plain torch."""
    layer, inputs = TimeAwareAttention(width, HEADS).train(train), visits(lengths, width)
    with torch.no_grad():
        expected = padded_hitanet(layer, *inputs)
        torch.testing.assert_close(layer(*inputs), expected, rtol=0, atol=1e-4)
    peer = torch_layer(width, train)
    if not train:  # in inference torch's encoder drops the padding too
        peer = torch.nn.TransformerEncoder(peer, 1).eval()

    def transformer(x, times, lengths):
        padding = padding_of(lengths)
        return stepper(lambda: peer(x, None, padding), [x, *peer.parameters()], train)

    def same_model(x, *rest):
        return stepper(lambda: padded_hitanet(layer, x, *rest)[0], [x, *layer.parameters()], train)

    return {
        "pytsm": stepper(lambda: layer(*inputs)[0], [inputs[0], *layer.parameters()], train),
        **bucketed("TransformerEncoderLayer", transformer, lengths, *inputs[:2]),
        **bucketed("same model on SDPA", same_model, lengths, *inputs[:2]),
    }


def steps_calls(lengths, width, train):
    """``TimeAwareAttention.steps`` beside torch's layer with a causal mask."""
    layer = TimeAwareAttention(width, HEADS, causal=True).train(train)
    inputs, peer = visits(lengths, width), torch_layer(width, train)

    def transformer(x, lengths):  # a causal mask hides the padding as well
        mask = torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return stepper(lambda: peer(x, mask, is_causal=True), [x, *peer.parameters()], train)

    ours = stepper(lambda: layer.steps(*inputs), [inputs[0], *layer.parameters()], train)
    return {"pytsm": ours, **bucketed("TransformerEncoderLayer", transformer, lengths, inputs[0])}


def op_calls(lengths, head_width, train):
    """``ragged_attention`` beside ``scaled_dot_product_attention``."""
    qkv = torch.randn(sum(lengths), 3, HEADS, head_width, requires_grad=True)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    padded = torch.nn.utils.rnn.pad_sequence(qkv.detach().split(lengths), batch_first=True)

    def sdpa(padded, lengths):
        parts = [part.contiguous().requires_grad_() for part in padded.permute(2, 0, 3, 1, 4)]
        padding = padding_of(lengths)
        seen = None if padding is None else ~padding[:, None, None]
        return lambda: functional.scaled_dot_product_attention(*parts, seen), parts

    def ours():
        return ragged_attention(qkv, offsets)

    expected = sdpa(padded, offsets.diff())[0]().transpose(1, 2)
    real = torch.arange(max(lengths)) < offsets.diff()[:, None]
    torch.testing.assert_close(ours(), expected[real])
    peers = bucketed("SDPA", lambda *bucket: stepper(*sdpa(*bucket), train), lengths, padded)
    return {"pytsm": stepper(ours, [qkv], train), **peers}


def milliseconds_and_ratios(seconds):
    """A row of a table: pytsm's time, and each peer's best time over it."""
    ours, *peers = seconds
    row = {f"{ours}, ms": 1e3 * seconds[ours]}
    for name in peers:
        column = f"x {name.partition('/')[0]}"
        row[column] = min(row.get(column, np.inf), seconds[name] / seconds[ours])
    return row
