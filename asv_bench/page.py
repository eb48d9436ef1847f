"""Write the performance pages and the README's table: `python -m asv_bench.page ALL.json ONE.json`.

The files are from `asv_bench.race --save`, on all threads and on one.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from asv_bench.race import Row, summary

DOCS = Path(__file__).parent.parent / "docs"
Suites = dict[str, list[Row]]
HEADLINES = {
    "Streaming ONNX models, such as Silero VAD, against onnxruntime": ["streaming-models"],
    "256 streams of Silero VAD, against onnxruntime's batched call": ["many-streams"],
    "Sequence models from ONNX files, against onnxruntime": ["sequence-models"],
    "Keras forecasters at batch 1, against `tf.function`": ["keras-models"],
    "Your own cell: inference, training, against JAX": ["cells", "cells-training"],
    "Narrow steps, such as GARCH: inference, training, against JAX": ["narrow", "narrow-training"],
    "Steps of tensors, such as Mamba: the same": ["tensor", "tensor-training"],
    "LSTM inference, training": ["lstm", "lstm-training"],
    "GRU inference, training": ["gru", "gru-training"],
    "Small layers": ["small-layers"],
    "int8 layers": ["int8"],
    "One streaming step": ["streaming"],
    "Gather and its gradient": ["gather"],
    "Bags, scatter and lookups along several axes": ["reducing"],
    "Slice, tile, split and concat": ["copies"],
    "Those with shapes that never repeat, against NumPy": ["new-shapes"],
}


def read(path: Path) -> tuple[dict[str, Any], Suites]:
    results = json.loads(path.read_text(encoding="utf-8"))
    suites = {name: [Row(*row) for row in rows] for name, rows in results["suites"].items() if rows}
    first = [name for names in HEADLINES.values() for name in names if name in suites]
    return results, {name: suites[name] for name in (*first, *suites)}


def _table(header: str, alignment: str, rows: list[list[str]]) -> str:
    return "\n".join([header, alignment, *(f"| {' | '.join(cells)} |" for cells in rows)])


def overview(many: Suites, one: Suites) -> str:
    def cells(rows: list[Row] | None) -> list[str]:
        if not rows:
            return [""] * 3
        mean, worst, lost = summary(rows)
        return [f"{mean:.2f}x", f"{worst:.2f}x", f"{lost} of {len(rows)}"]

    return _table(
        "| Suite | All threads: mean | Worst | Lost | One thread: mean | Worst | Lost |",
        "|---|--:|--:|--:|--:|--:|--:|",
        [[f"`{name}`", *cells(rows), *cells(one.get(name))] for name, rows in many.items()],
    )


def measured_on(hardware: str) -> str:
    return f"Measured on {hardware.partition(':')[0]}."


def headlines(many: Suites, hardware: str) -> str:
    rows = [
        [job, ", ".join(f"{summary(many[name])[0]:.2f}x" for name in names)]
        for job, names in HEADLINES.items()
        if set(names) <= set(many)
    ]
    table = _table("| Job | Ratio |", "|---|--:|", rows)
    return f"{measured_on(hardware)}\n\n{table}"


def every_row(many: Suites, one: Suites) -> str:
    def ratio(row: Row) -> str:
        return f"**{row.ratio:.2f}**" if row.ratio < 1 else f"{row.ratio:.2f}"

    alone = {
        row.name: [f"{row.ours * 1e6:,.0f}", ratio(row)] for rows in one.values() for row in rows
    }
    lines = []
    for suite, rows in many.items():
        lines.append([f"**{suite}**", *[""] * 6])
        for row in rows:
            own = [f"`{row.name}`", f"{row.ours * 1e6:,.0f}", row.rate, row.peer, ratio(row)]
            lines.append(own + alone.get(row.name, ["", ""]))
    header = "| Case | Ours, us | Rate | Fastest peer | Ratio | One thread, us | Ratio |"
    return _table(header, "|---|--:|--:|---|--:|--:|--:|", lines)


def chart(many: Suites, one: Suites) -> Figure:
    figure = Figure((7.5, 1.3 + 0.36 * len(many)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(0.01, 1, color="#fbeaea")
    for suites, shift, color, label in (
        (many, -0.17, "C0", "all threads"),
        (one, 0.17, "C1", "one thread"),
    ):
        shown = [(n + shift, suites[name]) for n, name in enumerate(many) if name in suites]
        for height, rows in shown:
            axes.plot(
                [row.ratio for row in rows], [height] * len(rows), ".", color=color, alpha=0.5
            )
        means = [summary(rows)[0] for _, rows in shown]
        heights = [height for height, _ in shown]
        axes.plot(means, heights, "D", color=color, markeredgecolor="black", label=f"mean, {label}")
    ratios = [row.ratio for suites in (many, one) for rows in suites.values() for row in rows]
    ticks = 2.0 ** np.arange(np.floor(np.log2(min(*ratios, 0.5))), np.log2(max(ratios)) + 1)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(many)), list(many))
    axes.set(xlim=(ticks[0], ticks[-1]), ylim=(len(many) - 0.5, -0.5))
    axes.set_xlabel("The fastest peer's time over ours. A dot is a case; left of 1x we lose.")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def filled(page: str, **sections: str) -> str:
    """`page`, with each section between its two marker comments."""
    for name, text in sections.items():
        start, end = f"<!-- generated: {name} -->", "<!-- end -->"
        before, found, rest = page.partition(start)
        if not found or end not in rest:
            raise ValueError(f"the page has no {start} followed by {end}")
        page = f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("all_threads", type=Path)
    parser.add_argument("one_thread", type=Path)
    args = parser.parse_args()
    (results, many), (alone, one) = read(args.all_threads), read(args.one_thread)
    machine = f"- {results['hardware']}\n- {alone['hardware']}\n- {results['versions']}"
    pages = {
        DOCS / "performance.md": {"overview": overview(many, one), "machine": machine},
        DOCS / "every-case.md": {"rows": every_row(many, one)},
        DOCS.parent / "README.md": {"headlines": headlines(many, results["hardware"])},
    }
    for page, sections in pages.items():
        page.write_text(filled(page.read_text(encoding="utf-8"), **sections), encoding="utf-8")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "numbakit"}):
        chart(many, one).savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
