"""The gallery of faults: bugs of the kinds that people really ship, each with the claim that must catch it.

Each runs as a parameter of its claim's own test, `[catches-NAME]`, which passes only if an assertion fails.
"""

import inspect
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType


@dataclass(frozen=True)
class Fault:
    """In the function `where`, the text `right` becomes `wrong` for the length of one test."""

    name: str
    claim: str
    where: str
    right: str
    wrong: str
    backend: str = "formula"  # for a claim that takes one

    def function(self):
        return inspect.unwrap(resolve_name(f"minillm.{self.where}"))

    def code(self):
        function = self.function()
        source = inspect.getsource(function)
        if source.count(self.right) != 1:
            raise LookupError(f"the fault {self.name} is stale: {self.where} should contain {self.right!r} once")
        path = Path(inspect.getfile(function))
        module = path.read_text(encoding="utf-8").replace(source, source.replace(self.right, self.wrong))
        return next(
            code for code in _within(compile(module, path, "exec")) if code.co_qualname == function.__qualname__
        )


def _within(code):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _within(inner)


# fmt: off
FAULTS = [
    # The mask
    Fault("mask-off-by-one", "mask.upper-triangle", "model.attention.causal_mask",
          "S - T + 1", "S - T + 2"),
    Fault("mask-hides-the-past", "attn.future-weight-zero", "model.attention.causal_mask",
          ".triu(S - T + 1)", ".tril(-1)"),
    Fault("mask-of-ones-and-zeros", "attn.future-weight-zero", "model.attention.attention",
          "scores + mask", "scores + (mask == 0)"),
    Fault("finite-mask", "attn.huge-scores", "model.attention.causal_mask",
          "-math.inf", "-1e4"),
    Fault("first-query-sees-nothing", "attn.rows-sum-to-one", "model.attention.causal_mask",
          "S - T + 1", "S - T"),
    Fault("fused-kernel-not-causal", "model.causal", "fast.attention.fused",
          "is_causal=T == S", "is_causal=False"),
    Fault("mask-overflows-float16", "attn.half-precision", "model.attention.attention",
          "scores + mask", "scores + mask.isinf() * torch.tensor(-1e9).to(q.dtype)"),

    # Scores and heads
    Fault("scaled-by-model-width", "attn.formula", "model.attention.attention",
          "math.sqrt(q.size(-1))", "math.sqrt(q.size(1) * q.size(-1))"),
    Fault("scaled-without-the-root", "attn.formula", "model.attention.attention",
          "math.sqrt(q.size(-1))", "q.size(-1)"),
    Fault("softmax-over-queries", "attn.rows-sum-to-one", "model.attention.attention",
          "softmax(dim=-1)", "softmax(dim=-2)"),
    Fault("keys-detached", "attn.gradients", "model.attention.attention",
          "q @ k.transpose(-2, -1)", "q @ (k.detach() + 0 * k).transpose(-2, -1)"),
    Fault("heads-split-by-reshape", "heads.split", "model.attention.split_heads",
          "x.unflatten(-1, (heads, -1)).transpose(1, 2)", "x.reshape(len(x), heads, x.size(1), -1)"),
    Fault("heads-merged-by-reshape", "heads.concat", "model.attention.merge_heads",
          "x.transpose(1, 2).flatten(2)", "x.reshape(len(x), x.size(2), -1)"),
    Fault("values-from-the-key-matrix", "attn.learns", "model.attention.SelfAttention.forward",
          "self.value(x)", "self.key(x)"),

    # Blocks, norms and dropout
    Fault("no-residual", "block.two-residual-sublayers", "model.lm.Block.forward",
          "self.attention_norm(x + ", "self.attention_norm("),
    Fault("one-norm-used-twice", "block.either-norm", "model.lm.Block.forward",
          "self.feed_forward_norm(x))", "self.attention_norm(x))"),
    Fault("no-relu", "ffn.linear-relu-linear", "model.lm.FeedForward.forward",
          ".relu()", ""),
    Fault("no-final-norm", "stack.torch-layers", "model.lm.DecoderLM.forward",
          "self.final_norm(x)", "x"),
    Fault("norm-divides-by-n-minus-one", "norm.formula", "model.lm.Block.__init__",
          "attention_norm = nn.LayerNorm(config.width)",
          "attention_norm = lambda x: (x - x.mean()) / (x.float().var() + 1e-5).sqrt()"),
    Fault("norm-epsilon-outside-the-root", "norm.formula", "model.lm.Block.__init__",
          "attention_norm = nn.LayerNorm(config.width)",
          "attention_norm = lambda x: (x - x.mean()) / (x.float().std(correction=0) + 1e-5)"),
    Fault("norm-squares-in-float16", "norm.formula", "model.lm.Block.__init__",
          "attention_norm = nn.LayerNorm(config.width)",
          "attention_norm = lambda x: (x - x.mean()) / ((x - x.mean()).square().mean() + 1e-5).sqrt()"),
    Fault("dropout-in-evaluation", "block.dropout", "model.lm.Block.forward",
          "self.dropout(self.feed_forward(x))", "nn.functional.dropout(self.feed_forward(x), 0.1)"),

    # Positions, tying and initialisation
    Fault("no-positions", "embed.sum", "model.lm.DecoderLM.forward",
          "tokens + positions", "tokens"),
    Fault("values-rotated-too", "rotary.queries-and-keys", "model.attention.SelfAttention.forward",
          "q, k = rotate(q, start),", "v, q, k = rotate(v, start), rotate(q, start),"),
    Fault("positions-rounded-to-bfloat16", "rotary.formula", "model.attention.rotate",
          "[:, None] * speeds", "[:, None].to(x.dtype) * speeds"),
    Fault("long-input-silently-cut", "model.input-limits", "model.lm.DecoderLM.forward",
          "start + ids.size(1)", "start + (ids := ids[:, : self.config.context]).size(1)"),
    Fault("tied-by-copying", "tie.same-parameter", "model.lm.DecoderLM.__init__",
          "= self.token_embedding.weight", "= nn.Parameter(self.token_embedding.weight.detach().clone())"),
    Fault("tied-to-a-large-table", "tie.initial-loss", "model.lm.DecoderLM.__init__",
          'config.init == "small"', "False"),
    Fault("one-block-in-every-layer", "model.every-weight-learns", "model.lm.DecoderLM.__init__",
          "Block(config) for _ in range(config.layers)", "[Block(config)] * config.layers"),
    Fault("blocks-in-a-plain-list", "model.every-weight-learns", "model.lm.DecoderLM.__init__",
          "nn.ModuleList(", "list("),
    Fault("logits-sequence-first", "model.logits-shape", "model.lm.DecoderLM.forward",
          "return logits", "return logits.transpose(0, 1)"),

    # The KV cache
    Fault("is-causal-after-a-cache", "attn.cached-keys", "fast.attention.fused",
          "v, mask)", "v, is_causal=True)", backend="torch"),
    Fault("no-mask-after-a-cache", "cache.any-chunking", "fast.attention.fused",
          "1 < T < S or (S < WIDEST_REGISTER and q.is_cpu)", "False", backend="torch"),
    Fault("positions-restart-after-a-cache", "cache.any-chunking", "model.lm.DecoderLM.forward",
          "torch.arange(start, end,", "torch.arange(end - start,"),
    Fault("rotation-restarts-after-a-cache", "cache.any-chunking", "model.attention.SelfAttention.forward",
          "cache.length if cache else 0", "0"),
    Fault("cache-drops-its-oldest-entry", "generate.sliding-window", "model.decoding.generate",
          "end - context : end]",
          "end - 1, None],"
          " [vars(c).update(k=c.k[:, :, 1:], v=c.v[:, :, 1:], length=c.length - 1) or c for c in cache]"),
    Fault("window-one-short", "generate.sliding-window", "model.decoding.generate",
          "end - context : end", "end - context + 1 : end"),

    # Sampling
    Fault("first-position-predicts", "generate.greedy", "model.decoding.generate",
          "cache)[:, -1]", "cache)[:, 0]"),
    Fault("temperature-multiplies", "sample.temperature", "model.decoding.next_token_probabilities",
          "/ temperature", "* temperature"),
    Fault("tiny-temperature-overflows", "sample.greedy-limit", "model.decoding.next_token_probabilities",
          "(ranked - ranked[:, :1])", "ranked"),
    Fault("top-k-keeps-one-more", "sample.top-k", "model.decoding.next_token_probabilities",
          "top_k:]", "top_k + 1 :]"),
    Fault("top-p-drops-the-crossing-token", "sample.top-p", "model.decoding.next_token_probabilities",
          " - probabilities >= top_p", " > top_p"),
    Fault("sampled-rank-taken-for-id", "sample.frequencies", "model.decoding.next_token_probabilities",
          "torch.empty_like(ranked).scatter(-1, order, ranked.softmax(dim=-1))", "ranked.softmax(dim=-1)"),
    Fault("generates-with-dropout", "generate.inference-mode", "model.decoding.evaluating",
          "model.eval()", "pass"),
    Fault("generate-forces-training", "generate.forces-train-mode", "model.decoding.evaluating",
          "module.training = training", "module.training = True"),

    # The seq2seq
    Fault("peeks-at-the-first-step", "peek.context", "model.seq2seq.Decoder.forward",
          "encoded[:, -1:]", "encoded[:, :1]"),
    Fault("peeks-at-the-mean", "peek.only-last-step", "model.seq2seq.Decoder.forward",
          "encoded[:, -1:]", "encoded.mean(1, keepdim=True)"),
    Fault("peek-comes-first", "peek.summary-last", "model.seq2seq.Decoder._beside",
          "[x, summary]", "[summary, x]"),
    Fault("decoder-starts-blank", "peek.initial-state", "model.seq2seq.Decoder.forward",
          "self.gru(gru_input, state)", "self.gru(gru_input)"),
    Fault("encoder-runs-on-from-row-to-row", "encoder.shapes", "model.seq2seq.GRU.forward",
          "self.batch_first)", "self.batch_first) if len(x) == 1 else self(x.flatten(0, 1)[None])"),
    Fault("padded-to-the-longest-in-the-batch", "encoder.padding-is-read", "data.layout.encode_questions",
          "padded_length(max(questions, key=len), layout)", "max(map(len, questions))"),
    Fault("state-lost-between-steps", "seq.greedy-feedback", "model.decoding.free_run",
          "logits, state =", "logits, _ ="),
    Fault("one-row-stops-them-all", "seq.rows-stop-separately", "model.decoding.free_run",
          ".all()", ".any()"),
    Fault("answer-left-backwards", "seq.generate-text", "jobs.pairs.answer",
          "text[::-1]", "text"),

    # Labels and padding
    Fault("labels-not-shifted", "label.next-token", "data.next_token_labels",
          "ids[:, 1:]", "ids[:, :-1]"),
    Fault("last-label-from-the-next-row", "label.last-is-zero", "data.next_token_labels",
          "F.pad(ids[:, 1:], (0, 1), value=filler)", "ids.roll(-1)"),
    Fault("window-repeats-its-last-token", "windows.cover", "data.Windows.batch",
          ">= len(self.ids)", "> len(self.ids)"),
    Fault("decoder-fed-its-own-label", "seq.teacher-forcing", "data.teacher_inputs",
          "targets[:, :-1]", "targets[:, 1:]"),
    Fault("stopping-never-taught", "loss.counts-padding", "data.Pairs._encode",
          "previous == self.tokenizer.pad_id", "targets == self.tokenizer.pad_id"),
    Fault("reversed-before-padding", "transform.reverse", "data.layout.encode_questions",
          "padded.flip(-1)", "tokenizer.pad([text[::-1] for text in questions], layout.source_length)"),
    Fault("short-batch-dropped", "data.batch-count", "data.batches",
          "len(examples)", "len(examples) // size * size"),

    # Loss and metrics
    Fault("labels-shifted-twice", "loss.flatten", "metrics.summed_loss",
          "labels.flatten()", "labels.flatten().roll(-1)"),
    Fault("softmax-before-the-loss", "loss.landmarks", "metrics.summed_loss",
          "logits.flatten(0, 1)", "logits.flatten(0, 1).softmax(-1)"),
    Fault("mean-of-no-labels", "loss.ignored-labels", "metrics.summed_loss",
          'reduction="sum")', 'reduction="mean") * count_labels(labels)'),
    Fault("padding-counts-in-accuracy", "metric.ignores-padding", "metrics.score_predictions",
          "ignored | (labels == pad_id)", "ignored"),
    Fault("ignored-labels-count-as-wrong", "metric.ignored-labels", "metrics.score_predictions",
          "(right | ignored)", "right"),
    Fault("exact-match-accepts-overruns", "metric.exact-match", "metrics.score_predictions",
          "(right | ignored)", "(right | padding)"),
    Fault("validated-with-teacher-forcing", "val.free-running", "training.evaluate",
          "written(model, inputs[0], labels, logits)", "logits.argmax(dim=-1)"),

    # Tokenizer, data files and the split
    Fault("unknown-character-dropped", "tok.unknown-dropped", "data.tokenizer.Tokenizer.encode",
          "else text)]", "else text) if token in self.ids]"),
    Fault("unknown-character-read-as-zero", "tok.unknown-dropped", "data.tokenizer.Tokenizer.encode",
          "self.ids[token]", "self.ids.get(token, 0)"),
    Fault("decodes-past-the-end", "decode.no-stop", "data.tokenizer.Tokenizer.decode",
          "in before_end", "in tokens"),
    Fault("read-in-a-legacy-encoding", "file.utf-8", "data.files.decode_text",
          '"utf-8-sig"', '"latin-1"'),
    Fault("byte-order-mark-kept", "file.bom", "data.files.decode_text",
          '"utf-8-sig"', '"utf-8"'),
    Fault("trains-on-the-held-out-rows", "split.disjoint", "data.Pairs.split",
          "rows[~held]", "rows"),
    Fault("swapped-sum-held-out", "split.disjoint", "data.Pairs.split",
          'sorted(question.split("+"))', 'question.split("+")'),

    # Training, resuming and several processes
    Fault("gradients-never-cleared", "train.fresh-gradients", "training.backpropagate",
          "model.zero_grad()", "pass"),
    Fault("dropout-stays-off-after-validation", "train.mode", "model.decoding.evaluating",
          "module.training = training", "pass"),
    Fault("same-order-every-epoch", "data.shuffled", "training.training_steps",
          "progress.seed, epoch)", "progress.seed, 0)"),
    Fault("same-dropout-every-step", "train.fresh-chance", "training.training_steps",
          "progress.seed, progress.step, ", "progress.seed, "),
    Fault("adam-never-counts-its-steps", "train.adam", "training.optimizer.Optimizer._adam",
          "float(steps_done)", "0.0"),
    Fault("best-weights-kept-by-reference", "train.keep-best", "training.loop._finish_round",
          "weight.clone()", "weight"),
    Fault("muon-on-the-tables", "train.muon-hidden-only", "training.optimizer.hidden_matrices",
          "tables + output_layer", "output_layer"),
    Fault("resume-loses-the-random-state", "train.resume", "training.training_steps",
          "seed_device(", "progress.step or seed_device("),
    Fault("resume-loses-the-optimizer", "train.resume", "training.optimizer.Optimizer.__init__",
          "moments.get(name, zeros)", "zeros"),
    Fault("mean-of-the-processes-means", "train.any-division", "training.backpropagate",
          "max(1, label_count)", "max(1, count_labels(labels)) / processes.count()"),
    Fault("validation-repeats-examples", "val.any-division", "data.batches",
          "torch.arange(len(examples))",
          "(torch.arange(len(examples) + -len(examples) % processes) % len(examples))"),

    # Checkpoints
    Fault("wrapper-prefix-saved", "checkpoint.wrapped", "jobs.saving.save",
          "model = _unwrapped(model)", 'return torch.save({"weights": dict.fromkeys(model.state_dict())}, path)'),
    Fault("weights-never-loaded", "checkpoint.round-trip", "jobs.saving.load",
          "checkpoint.model.to", "type(checkpoint.model)(checkpoint.model.config).eval().to"),
    Fault("missing-weight-overlooked", "checkpoint.strict", "jobs.checkpoint.from_contents",
          'load_state_dict(weights)', 'load_state_dict(weights, strict=False)'),
    Fault("loading-unpickles-anything", "checkpoint.only-data", "jobs.checkpoint.read",
          "weights_only=True", "weights_only=False"),
    Fault("loading-breaks-the-tie", "checkpoint.keeps-tie", "jobs.saving.load",
          "    return ", "    checkpoint.model.load_state_dict(checkpoint.model.state_dict(), assign=True); return "),
    Fault("vocabulary-sorted-on-saving", "checkpoint.vocabulary", "jobs.checkpoint.Checkpoint.contents",
          "tokenizer.characters", '"".join(sorted(tokenizer.characters))'),
]
# fmt: on
