"""Turns the timings into ratios, as text and as a picture."""

from statistics import geometric_mean
from typing import NamedTuple

BEST = "the faster"  # of the first two peers, at each size
WORKS = {  # what a size lists, and who is compared with minillm
    "forward": ("(B, H, T, D)", ["torch", "ONNX Runtime", BEST, "formula"]),
    "forward and backward": ("(B, H, T, D)", ["torch", "formula"]),
    "generation": ("(layers, H, E, tokens, B)", ["CTranslate2"]),
}


class Timing(NamedTuple):
    work: str
    size: tuple
    runner: str
    seconds: float
    flops: int


class Machine(NamedTuple):
    name: str
    peak: float  # operations a second


def machine(device):
    """The peak is the best of torch's matrix-product libraries: MKL, the default, is far from it on some chips."""
    import torch
    from cpuinfo import get_cpu_info
    from torch.utils.benchmark import Timer

    threads, n = torch.get_num_threads(), 2048
    matrices = [torch.randn(n, n, device=device)]
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{get_cpu_info()['brand_raw']}, {torch.backends.cpu.get_cpu_capability()}, {threads} threads"
        matrices += [matrices[0].to_mkldnn()] if torch.backends.mkldnn.is_available() else []
    timers = [Timer("torch.nn.functional.linear(x, x)", globals={"x": x}, num_threads=threads) for x in matrices]
    seconds = min(min(timer.blocked_autorange(min_run_time=0.5).times) for timer in timers)
    return Machine(f"{name}, torch {torch.__version__}", 2 * n**3 / seconds)


def by_size(timings, work, runner):
    """Of several timings at one size, the best."""
    runners = WORKS[work][1][:2] if runner == BEST else [runner]
    slowest_first = sorted(timings, key=lambda timing: -timing.seconds)
    found = {timing.size: timing for timing in slowest_first if timing.work == work and timing.runner in runners}
    return dict(sorted(found.items(), key=lambda item: item[0][2:]))


def speedups(timings, work, runner, peer):
    """How many times as fast as `peer`, at each size that both ran."""
    ours, theirs = by_size(timings, work, runner), by_size(timings, work, peer)
    return {size: theirs[size].seconds / ours[size].seconds for size in ours if size in theirs}


def lines(timings, machine):
    yield machine.name
    yield f"matrix-product peak: {machine.peak / 1e9:.0f} GFLOP/s in float32"
    for work, (sizes, peers) in WORKS.items():
        if not (ours := by_size(timings, work, "minillm")):
            continue
        ratios = {peer: found for peer in peers if (found := speedups(timings, work, "minillm", peer))}
        yield f"\n{work}: our time, and our speed as a multiple of each peer's"
        yield row(sizes, "minillm", "of peak", *ratios)
        for size, timing in ours.items():
            share = timing.flops / timing.seconds / machine.peak
            compared = (f"{found[size]:.2f}x" if size in found else "" for found in ratios.values())
            yield row(str(size), f"{timing.seconds * 1000:.3f} ms", f"{share:.1%}", *compared)
        for name, summary in [("geometric mean", geometric_mean), ("lowest", min)] if ratios else []:
            yield row(name, "", "", *(f"{summary(found.values()):.2f}x" for found in ratios.values()))


def row(label, *cells):
    return f"  {label:26}" + "".join(f"{cell:>13}" for cell in cells)


def plot(timings, machine, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    figure.suptitle(f"Causal attention in float32\n{machine.name}", fontsize=11)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, work in zip(panels, ["forward", "forward and backward"], strict=True):
        for runner, style in [("minillm", "o-"), ("formula", ".:")]:
            ratios = speedups(timings, work, runner, "torch")
            for colour, head_size in enumerate(sorted({D for *_, D in ratios})):
                points = {T: ratio for (_, _, T, D), ratio in ratios.items() if head_size == D}
                axes.loglog(*zip(*points.items(), strict=True), f"{style}C{colour}", label=f"{runner}, D = {head_size}")
        lengths, ticks = sorted({T for _, _, T, _ in by_size(timings, work, "torch")}), [2.0**n for n in range(-4, 5)]
        axes.axhline(1, color="black", linewidth=1)
        axes.set(title=work, xlabel="length T")
        axes.set_xticks(lengths, map(str, lengths))
        axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("speed, with torch's fused kernel at 1×")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
