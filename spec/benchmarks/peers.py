"""The same work in other libraries. A benchmark whose peer is not installed is skipped."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

# Beside torch's threads, CTranslate2's are several times slower, so it gets a process without torch.
SERVER = """
import json, sys
sys.modules["torch"] = sys.modules["transformers"] = None
import ctranslate2
folder, device, threads, prompts, count = json.loads(sys.argv[1])
generator = ctranslate2.Generator(folder, device, compute_type="float32", intra_threads=threads)
for _ in sys.stdin:  # without the prompt in its result, it reads that in one pass
    results = generator.generate_batch(prompts, max_length=count, end_token=[], include_prompt_in_result=False)
    print(json.dumps([result.sequences_ids[0] for result in results]), flush=True)
"""


def onnx_attention(q, k, v, operator):
    """ONNX Runtime has two operators for it, and neither is the faster everywhere."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    (B, H, T, _), make = q.shape, onnx.helper
    given = {name: x.transpose(1, 2).flatten(2).contiguous().numpy() for name, x in zip("qkv", (q, k, v), strict=True)}
    if operator == "GroupQueryAttention":
        given |= {"ends": torch.full((B,), T - 1).int().numpy(), "length": torch.tensor(T).int().numpy()}
        inputs, outputs = ["q", "k", "v", "", "", "ends", "length"], ["out", "keys", "values"]
        node = make.make_node(operator, inputs, outputs, domain="com.microsoft", num_heads=H, kv_num_heads=H)
    else:
        node = make.make_node(operator, list(given), ["out"], is_causal=1, q_num_heads=H, kv_num_heads=H)
    graph = make.make_graph(
        [node],
        "attention",
        [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ],
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output],
    )
    sets = [make.make_opsetid("", 23), make.make_opsetid("com.microsoft", 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(
        make.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString(), options
    )
    return lambda: session.run(["out"], given)[0]


def save_for_ctranslate2(model, folder):
    """A pre-norm DecoderLM that has learned positions."""
    ctranslate2 = pytest.importorskip("ctranslate2")
    config = model.config
    spec = ctranslate2.specs.TransformerDecoderModelSpec.from_config(config.layers, config.heads)

    def linear(into, *layers):
        into.weight = torch.cat([layer.weight for layer in layers]).detach().numpy()
        if layers[0].bias is not None:
            into.bias = layers[0].bias.detach().numpy()

    def norm(into, layer):
        into.gamma, into.beta = layer.weight.detach().numpy(), layer.bias.detach().numpy()

    decoder = spec.decoder
    decoder.scale_embeddings, decoder.embeddings.weight = False, model.token_embedding.weight.detach().numpy()
    decoder.position_encodings.encodings = model.position_embedding.weight.detach().numpy()
    norm(decoder.layer_norm, model.final_norm)
    linear(decoder.projection, model.head)
    for layer, block in zip(decoder.layer, model.blocks, strict=True):
        norm(layer.self_attention.layer_norm, block.attention_norm)
        linear(layer.self_attention.linear[0], block.attention.query, block.attention.key, block.attention.value)
        linear(layer.self_attention.linear[1], block.attention.output)
        norm(layer.ffn.layer_norm, block.feed_forward_norm)
        linear(layer.ffn.linear_0, block.feed_forward.expand)
        linear(layer.ffn.linear_1, block.feed_forward.output)
    spec.config.unk_token = spec.config.bos_token = spec.config.eos_token = "0"
    spec.register_vocabulary(list(map(str, range(config.vocab_size))))
    spec.validate()
    spec.optimize()
    spec.save(str(folder))


@contextmanager
def ctranslate2_generation(model, ids, new_tokens, threads, folder):
    """Gives a function that returns the new tokens, as JSON."""
    save_for_ctranslate2(model, folder)
    job = [str(folder), ids.device.type, threads, [list(map(str, row)) for row in ids.tolist()], new_tokens]
    command = [sys.executable, "-c", SERVER, json.dumps(job)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1, text=True) as server:
        yield lambda: server.stdin.write("\n") and server.stdout.readline()
