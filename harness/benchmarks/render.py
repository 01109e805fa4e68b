"""The tables and the chart."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from statistics import geometric_mean

from .cases import MODES
from .results import Result

BEGIN, END = "<!-- benchmark -->", "<!-- /benchmark -->"
MODE_NAMES = {"fp32": "fp32, the default", "mma": "fp16 with `--force-mma`"}
NOTES: dict[str, Callable[[Result], bool]] = {
    "\\* is recorded as a graph, but not compiled.": lambda result: not result.peer_compiled,
    "† was measured in an earlier run on such a card.": lambda result: result.peer_recorded,
}


def time(us: float | None) -> str:
    return "–" if us is None else f"{us:,.0f}" if us >= 100 else f"{us:.1f}" if us >= 0.1 else "<0.1"


def ratio(result: Result) -> str:
    return "–" if result.ratio is None else f"{result.ratio:.2f}"


def peer_time(result: Result) -> str:
    return time(result.peer_us) + "\\*" * (not result.peer_compiled) + "†" * result.peer_recorded


def tail(result: Result) -> str:
    return "–" if result.p99_us is None else f"{result.p99_us / result.us:.2f}"


def shape(result: Result) -> str:
    return ", ".join(f"{name} {size}" for name, size in result.dims.items())


def name(result: Result) -> str:
    return result.workload + " (host to host)" * (result.workload == "decoder")


def distinct(values: Iterable[str | None]) -> str:
    return " and ".join(dict.fromkeys(filter(None, values))) or "no peer"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first two columns are text, and the others figures."""
    lines = [headings, ["---", "---", *["--:"] * (len(headings) - 2)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def against_pytorch(results: list[Result], mean: bool) -> str:
    rows = [[name(r), shape(r), time(r.us), peer_time(r), ratio(r), time(r.floor_us), tail(r)] for r in results]
    if mean and (ratios := [r.ratio for r in results if r.ratio]):
        rows.append(["**Geometric mean**", f"{len(ratios)} rows", "", "", f"**{geometric_mean(ratios):.2f}**", "", ""])
    return table(["Model", "Shape", "unstall µs", "PyTorch µs", "Ratio", "Floor µs", "Our p99/p50"], rows)


def markdown(results: list[Result], chart: str) -> str:
    def having(*rows: str) -> list[Result]:
        return [result for result in results if result.case.kind in rows]

    parts = []
    if gpu := [result for result in results if result.case.mode == "fp16"]:
        rates = [f"{r.tflops:,.0f} TFLOP/s and {r.bandwidth:,.0f} GB/s" for r in gpu if r.tflops and r.bandwidth]
        parts += [
            f"![unstall's time as a share of PyTorch's]({chart})",
            f"{distinct(r.machine for r in gpu)}, fp16, models from the {distinct(r.exporter for r in gpu)} exporter. "
            f"The peer is {distinct(r.peer for r in gpu)}, compiled and recorded as a CUDA graph for each row's shape."
            + f" Floors are at the measured {'; '.join(dict.fromkeys(rates))}."
            * bool(rates),
        ]
        if notes := [note for note, holds in NOTES.items() if any(map(holds, gpu))]:
            parts.append(" ".join(notes))
    untuned = [result for result in results if result.row == "field-untuned"]
    if field := [result for result in having("field") if result not in untuned]:
        parts += ["Deployed architectures, at full size:", against_pytorch(field, mean=True)]
    if usual := having("opt", "one"):
        parts += ["The small workloads, at the optimal shape and at a batch of one:", against_pytorch(usual, mean=True)]
    if field and usual and (ratios := [r.ratio for r in field + usual if r.ratio]):
        parts.append(
            f"Over the {len(ratios)} rows of both tables, the geometric mean is **{geometric_mean(ratios):.2f}**."
        )
    if untuned:
        parts += ["Architectures that nothing was tuned on, but for regnet's grouped layers:"]
        parts += [against_pytorch(untuned, mean=False)]
    if others := having("large", "awkward"):
        parts += ["Near the profile's maximum, and at awkward sizes:", against_pytorch(others, mean=False)]
    if precise := having(*MODES):
        tuned = {result.workload for result in precise}
        chosen = sorted([r for r in having("opt") if r.workload in tuned] + precise, key=lambda r: r.workload)
        rows = [
            [r.workload, MODE_NAMES.get(r.row, r.case.mode), time(r.us), peer_time(r), f"{r.error:.1e}"] for r in chosen
        ]
        parts += [
            "Each precision at the optimal shape. The error is against PyTorch in fp32, as a share of the largest value:",
            table(["Model", "Precision", "unstall µs", "PyTorch µs", "Error"], rows),
        ]
    if cpu := [result for result in results if result.case.mode == "cpu"]:
        rows = [[r.workload, shape(r), r.row.removeprefix("cpu"), time(r.us), time(r.peer_us), ratio(r)] for r in cpu]
        parts += [
            f"On {distinct(r.machine for r in cpu)}, in fp32, against {distinct(r.peer for r in cpu)}:",
            table(["Model", "Shape", "Threads", "unstall µs", "onnxruntime µs", "Ratio"], rows),
        ]
    return "\n\n".join(parts)


def svg(results: list[Result]) -> str:
    """A bar for each row: our time as a share of the peer's, with the floor inside it."""
    left, width, top, pitch = 190, 440, 44, 22
    bars = [(r, r.peer_us) for r in results if r.case.mode == "fp16" and r.peer_us]
    scale = width / max([1.0, *(r.us / peer for r, peer in bars)])
    bottom = top + pitch * len(bars)

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    def box(x: float, y: float, length: float, colour: str) -> str:
        return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="14" fill="{colour}"/>'

    theirs, ours, floor = "#d9dde3", "#3b82d6", "#173d6b"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {bottom + 8}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for x, colour, words in ((0, floor, "floor"), (70, ours, "unstall"), (150, theirs, "PyTorch, built for the shape")):
        parts += [box(left + x, 14, 14, colour), text(left + x + 19, 25, words)]
    for number, (r, peer) in enumerate(bars):
        y = top + pitch * number
        parts.append(text(left - 8, y + 11, f"{r.workload} {'×'.join(map(str, r.dims.values()))}", "end"))
        layers = sorted([(peer, theirs), (r.us, ours), (r.floor_us or 0, floor)], reverse=True)
        parts += [box(left, y, scale * us / peer, colour) for us, colour in layers]
        parts.append(text(left + width + 8, y + 11, f"{ratio(r)}: {time(r.us)} of {time(peer)} µs"))
    return "\n".join([*parts, "</svg>\n"])


def render(page: Path, results: list[Result]) -> None:
    """Replaces what stands between the page's markers, and writes the chart beside it."""
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} needs a line {BEGIN} and a later line {END}")
    chart = page.with_suffix(".svg")
    chart.write_text(svg(results))
    page.write_text(f"{before}{BEGIN}\n{markdown(results, chart.name)}\n{END}{after}")
