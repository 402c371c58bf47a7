"""What is particular to the attention kernel: tile edges, strides, NaN, threads, and knowing when to stand aside."""

import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import minillm
from minillm import InputError, causal_attention
from minillm.fast.attention import tiled
from minillm.fast.loading import suits_processor

pytest.importorskip("numba")

LARGE = (2, 3, 70, 12)  # enough for "auto" to choose the kernel, and for the kernel to use threads


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def oracle(q, k, v):
    T, S = q.size(2), k.size(2)
    scores = q.double() @ k.double().mT / math.sqrt(q.size(3))
    future = torch.arange(S) > torch.arange(S - T, S)[:, None]
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ v.double()).float()


def with_gradients(attend, q, k, v, d_out):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return out, *torch.autograd.grad(out, inputs, d_out)


def assert_matches_oracle(q, k, v, d_out):
    expected = with_gradients(oracle, q, k, v, d_out)
    assert_close(tiled(q, k, v), expected[0], atol=1e-5, rtol=1e-5)
    assert_close(with_gradients(tiled, q, k, v, d_out), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("T", [1, 7, 8, 15, 16, 17, 31, 32, 33, 127, 128, 129, 300])
def test_every_edge_of_a_tile(T):
    for D in (1, 2, 4, 7, 8, 13, 32, 131):
        assert_matches_oracle(*torch.randn(4, 1, 2, T, D))


@pytest.mark.parametrize("B, H, cached", [(1, 1, 0), (1, 3, 70), (2, 2, 0)])
def test_a_few_long_heads_whose_backward_pass_is_shared_out(B, H, cached):
    (q, d_out), (k, v) = torch.randn(2, B, H, 777, 5), torch.randn(2, B, H, cached + 777, 5)

    assert_matches_oracle(q, k, v, d_out)


@pytest.mark.parametrize("cached", [1, 15, 31, 32, 33, 127, 128, 200])
def test_queries_that_follow_cached_keys(cached):
    for T in (1, 2, 32, 45):
        (q, d_out), (k, v) = torch.randn(2, 2, 1, T, 9), torch.randn(2, 2, 1, cached + T, 9)
        assert_matches_oracle(q, k, v, d_out)


@pytest.mark.parametrize("shape", [(0, 2, 30, 4), (2, 0, 30, 4), (2, 2, 0, 4), (2, 2, 30, 0)], ids=str)
def test_empty_tensors(shape):
    assert [x.shape for x in with_gradients(tiled, *torch.randn(4, *shape))] == [shape] * 4


LAYOUTS = {
    "split heads": lambda B, H, T, D: torch.randn(B, T, H, D).transpose(1, 2),
    "fused projection": lambda B, H, T, D: torch.randn(B, T, 3, H, D)[:, :, 1].transpose(1, 2),
    "features outermost": lambda B, H, T, D: torch.randn(D, T, H, B).permute(3, 2, 1, 0),
    "every other": lambda B, H, T, D: torch.randn(B, H, 2 * T, 2 * D)[:, :, 1::2, 1::2],
    "shared heads": lambda B, H, T, D: torch.randn(1, 1, T, D).expand(B, H, T, D),
    "one row": lambda B, H, T, D: torch.randn(D).expand(B, H, T, D),
    "one number": lambda B, H, T, D: torch.randn(()).expand(B, H, T, D),
    "overlapping rows": lambda B, H, T, D: torch.randn(B, H, T + D - 1).unfold(2, D, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout):
    for shape in [LARGE, (2, 2, 5, 9)]:
        for position in range(4):
            tensors = list(torch.randn(4, *shape))
            tensors[position] = LAYOUTS[layout](*shape)
            assert_matches_oracle(*tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torchs_kernel_gives_the_formulas_result_for_any_strides(layout):
    for shape in [(1, 1, 7, 16), (2, 3, 30, 4)]:
        for position in range(4):
            tensors = list(torch.randn(4, *shape))
            tensors[position] = LAYOUTS[layout](*shape)
            saw = with_gradients(lambda *qkv: causal_attention(*qkv, "torch"), *tensors)
            assert_close(saw, with_gradients(oracle, *tensors), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("S", [1, 5, 15, 16, 17, 40])
def test_no_back_end_hides_a_nan(S):
    for T, spoiled, backend in product({1, S}, "qk", ["auto", "torch"]):
        inputs = {"q": torch.randn(1, 1, T, 4), "k": torch.randn(1, 1, S, 4), "v": torch.randn(1, 1, S, 4)}
        inputs[spoiled][0, 0, 0, 1] = math.nan

        assert torch.equal(causal_attention(**inputs, backend=backend).isnan(), oracle(**inputs).isnan())


@pytest.mark.parametrize("backend", ["auto", "torch", "formula", "tiled"])
@pytest.mark.parametrize("lengths", [(30, 29, 29), (30, 30, 31), (30, 31, 30), (2, 1, 1)])
def test_a_query_without_its_key_or_a_key_without_its_value_is_refused(lengths, backend):
    with pytest.raises(InputError, match="a key and a value for each query"):
        causal_attention(*(torch.randn(2, 3, length, 4) for length in lengths), backend)


def test_heads_split_without_a_copy_are_merged_without_one():
    q = LAYOUTS["split heads"](*LARGE)

    assert tiled(q, q, q).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("t", [1, 20, 32, 69])
def test_nothing_in_the_future_reaches_the_past(t, poison):
    """Not even through a weight of zero, since 0 * inf is NaN."""
    q, k, v, d_out = torch.randn(4, *LARGE)
    out, d_q, _, _ = with_gradients(tiled, q, k, v, d_out)
    k[:, :, t:] = v[:, :, t:] = poison

    poisoned_out, poisoned_d_q, _, _ = with_gradients(tiled, q, k, v, d_out)

    assert torch.equal(poisoned_out[:, :, :t], out[:, :, :t])
    assert torch.equal(poisoned_d_q[:, :, :t], d_q[:, :, :t])


@pytest.mark.parametrize("name, reaches", [("q", (40,)), ("k", (slice(40, None),)), ("v", (slice(40, None), 3))])
def test_nan_reaches_exactly_what_depends_on_it(name, reaches):
    inputs = dict(zip("qkv", torch.randn(3, 1, 2, 200, 8), strict=True))
    inputs[name][0, 1, 40, 3] = math.nan
    expected = torch.zeros(1, 2, 200, 8, dtype=torch.bool)
    expected[0, 1][reaches] = True

    out, d_q, _, _ = with_gradients(tiled, *inputs.values(), torch.ones(1, 2, 200, 8))

    assert torch.equal(out.isnan(), expected)
    assert torch.equal(d_q.isnan().any(-1), expected.any(-1))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_pick_one_visible_value(sign):
    """A finite mask would lose to very negative scores, and a score rounded differently would blow up the gradient."""
    q, k, v, d_out = torch.randn(4, 1, 2, 200, 8)
    q, k = sign * 1e15 * q.abs(), 1e15 * k.abs()

    seen, expected = (with_gradients(attend, q, k, v, d_out) for attend in (tiled, oracle))

    assert torch.equal(seen[0], expected[0])
    assert_close(seen[3], expected[3])


def test_a_whole_block_of_keys_may_score_minus_infinity():
    q, k, v = torch.rand(3, 1, 1, 200, 4)
    k[:, :, :150] = -math.inf

    assert_close(tiled(q, k, v), oracle(q, k, v), equal_nan=True)


def test_what_is_kept_for_the_backward_pass_is_linear_in_length():
    q = torch.randn(1, 1, 1024, 4, requires_grad=True)

    out = tiled(q, q, q)
    kept = out.grad_fn.saved_tensors

    assert sum(x.numel() for x in kept) < 5 * q.numel()


def test_what_is_kept_may_be_moved():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: F.pad(x.detach(), (1, 0)), lambda x: x[..., 1:]):
        assert_matches_oracle(*torch.randn(4, *LARGE))


def test_the_number_of_threads_changes_no_bit():
    tensors, threads, results = torch.randn(4, *LARGE), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5, 19):
            torch.set_num_threads(count)
            results.append(with_gradients(tiled, *tensors))
    finally:
        torch.set_num_threads(threads)

    assert_close(results[1:], results[:1] * 3, atol=0, rtol=0)


def test_several_python_threads_may_call_at_once():
    jobs = torch.randn(16, 4, *LARGE)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: with_gradients(tiled, *job), jobs))

    assert_close(results, [with_gradients(tiled, *job) for job in jobs], atol=0, rtol=0)


def test_auto_takes_the_kernel_only_where_it_is_faster():
    def takes_kernel(*shape, **options):
        x = torch.randn(shape, requires_grad=True, **options)
        return type(causal_attention(x, x, x).grad_fn).__name__ == "AttentionBackward"

    assert takes_kernel(9, 4, 22, 4) == takes_kernel(*LARGE) == suits_processor()
    assert not takes_kernel(64, 4, 1, 32)
    assert not takes_kernel(1, 1, 22, 4)
    assert not takes_kernel(*LARGE, dtype=torch.float64)
    assert not takes_kernel(*LARGE, dtype=torch.bfloat16)


def test_under_autocast_auto_works_in_float32_and_answers_in_bfloat16():
    tensors = torch.randn(4, *LARGE).bfloat16()
    expected = [x.bfloat16() for x in with_gradients(oracle, *tensors.float())]

    with torch.autocast("cpu"):
        seen = with_gradients(causal_attention, *tensors)

    assert_close(seen, expected, **({} if suits_processor() else {"atol": 0.05, "rtol": 0.05}))


@pytest.mark.parametrize("k_shape", [(1, 3, 70, 12), (2, 1, 70, 12), (2, 3, 69, 12), (2, 3, 70, 11), (3, 70, 12)])
def test_shapes_that_would_read_past_the_end_are_refused(k_shape):
    q, k = torch.randn(LARGE), torch.randn(k_shape)

    for keys_and_values in [(k, k), (q, k)]:
        with pytest.raises(InputError, match="q must be"):
            tiled(q, *keys_and_values)


class Subclass(torch.Tensor):
    pass


def mapped(attend, *qkv):
    return torch.vmap(attend)(*(x[None] for x in qkv))[0]


def subclassed(attend, *qkv):
    return attend(*(x.as_subclass(Subclass) for x in qkv)).as_subclass(torch.Tensor)


def recorded(attend, *qkv):
    return make_fx(lambda *qkv: attend(*qkv))(*(-x for x in qkv))(*qkv)


@pytest.mark.filterwarnings("ignore")  # torch's own, on the speed of vmap
@pytest.mark.parametrize("transform", [mapped, subclassed, pytest.param(recorded, marks=pytest.mark.slow)])
def test_what_cannot_see_into_the_kernel_gets_torchs_or_an_error(transform):
    q, k, v = torch.randn(3, *LARGE)

    assert_close(transform(causal_attention, q, k, v), oracle(q, k, v))
    with pytest.raises(InputError, match="plain float32"):
        transform(tiled, q, k, v)


def test_no_tangent_is_dropped():
    with forward_ad.dual_level(), pytest.raises(InputError):
        tiled(*torch.randn(3, *LARGE))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no jit.trace")
@pytest.mark.filterwarnings("ignore")  # torch's own, on tracing
def test_no_result_is_traced_as_a_constant():
    with pytest.raises(InputError):
        torch.jit.trace(tiled, tuple(torch.randn(3, *LARGE)))


@pytest.mark.slow
def test_torch_compile_gives_the_same_results():
    attend = torch.compile(causal_attention, backend="aot_eager")

    for tensors in torch.randn(2, 4, *LARGE):
        assert_close(with_gradients(attend, *tensors), with_gradients(oracle, *tensors))


def python(*arguments, cwd=None, **environment):
    environment = os.environ | environment
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.slow
@pytest.mark.skipif(not suits_processor(), reason="needs a processor that can run AVX2")
@pytest.mark.parametrize("processor, features", [("generic", ""), ("haswell", "+avx2,+fma")])
def test_all_of_the_above_on_other_processors(processor, features, tmp_path):
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}

    python("-m", "pytest", __file__, str(Path(__file__).with_name("test_replay.py")), "-m", "not slow", **target)


@pytest.mark.slow
def test_compilation_is_cached_until_any_file_changes_and_needs_no_cache(tmp_path):
    package = shutil.copytree(Path(minillm.__file__).parent, tmp_path / "minillm", ignore=lambda *_: ["__pycache__"])
    hits = "-Bc", "from minillm.fast.launch import worker; print(worker.cache_hits)"

    assert [python(*hits, cwd=tmp_path) for _ in range(2)] == ["0", "1"]

    with (package / "fast/tiles.py").open("a", encoding="utf-8") as file:
        file.write("# an edit\n")
    assert python(*hits, cwd=tmp_path) == "0"

    blocked = package / "fast/__pycache__"  # a file in the folder's place stops even root from writing
    shutil.rmtree(blocked)
    blocked.touch()
    assert python(*hits, cwd=tmp_path, XDG_CACHE_HOME=str(blocked), HOME=str(blocked)) == "0"


@pytest.mark.slow
@pytest.mark.parametrize("cached, compiled", [("replay", "launch"), ("launch", "replay")])
def test_code_from_the_cache_works_beside_code_that_is_compiled_now(cached, compiled, tmp_path):
    """Two functions of one name would be told apart only by the order in which some process compiled them."""
    script = f"""if True:
        import torch, minillm.fast.{compiled}, minillm.fast.{cached}
        from minillm.fast.generation import replayed
        model, ids = minillm.DecoderLM(minillm.LMConfig(width=60)).eval(), torch.randint(1000, (3, 47))
        with minillm.model.backends.attention_backend("torch"):
            should_be = model(ids)
        torch.testing.assert_close([model(ids), replayed(model, 3, 47)(ids)], [should_be] * 2, atol=1e-4, rtol=0)
    """
    python("-c", f"import minillm.fast.{cached}", NUMBA_CACHE_DIR=str(tmp_path))

    python("-c", script, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["an empty cache file", "no thread pool"])
def test_a_kernel_that_does_not_load_leaves_the_work_to_torch(damage, tmp_path):
    script = """if True:
        import torch, minillm
        q = torch.randn(2, 3, 70, 12)
        print(torch.equal(minillm.causal_attention(q, q, q), minillm.causal_attention(q, q, q, "torch")))
        minillm.generate(minillm.DecoderLM(minillm.LMConfig(width=64)), torch.ones(8, 1, dtype=torch.long), 2)
    """
    if damage == "an empty cache file":
        python("-c", "from minillm.fast.loading import kernel; assert kernel()", NUMBA_CACHE_DIR=str(tmp_path))
        for file in tmp_path.rglob("*.nb?"):
            file.write_bytes(b"")
    else:
        script = f"import torch; torch._C.__file__ = 'nowhere.so'\n{script}"

    assert python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)) == "True"


@pytest.mark.slow
def test_without_numba_auto_uses_torch_and_tiled_says_what_is_missing():
    script = """if True:
        import sys, pytest, torch, minillm
        sys.modules["numba"] = None
        q = torch.randn(2, 3, 70, 12)
        assert torch.equal(minillm.causal_attention(q, q, q), minillm.causal_attention(q, q, q, "torch"))
        minillm.generate(minillm.DecoderLM(minillm.LMConfig(width=64)), torch.ones(8, 1, dtype=torch.long), 2)
        pytest.raises(minillm.InputError, minillm.causal_attention, q, q, q, "tiled").match("needs numba")
    """

    python("-c", script)
