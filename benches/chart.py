"""Draws the README's chart from the times of one run."""

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "fastcollate", 'transformers "pt"'
# The title of each race that is drawn, and its label.
RACES = {
    "padding, short": "padding, 32 × 16–128 tokens",
    "padding, medium": "padding, 64 × 64–512",
    "padding, long": "padding, 8 × 1,024–8,192",
    "padding, medium, from int64 arrays": "padding arrays, 64 × 64–512",
    "padding, medium, out of cache": "padding out of cache, 64 × 64–512",
    "causal LM, medium": "causal LM, 64 × 64–512",
    "masked LM, medium": "masked LM, 64 × 64–512",
    "flattening, medium": "flattening, 64 × 64–512",
}


def draw(times, path):
    """`times` has the seconds of each contender, under the title of its race."""
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for line, title in enumerate(RACES):
        ours, theirs = times[title][OURS], times[title][THEIRS]
        bar = axes.barh(line, theirs / ours, height=0.65, color="#c8501e")
        label = f"{theirs / ours:.0f}× ({ours * 1e6:,.0f} µs against {theirs * 1e6:,.0f})"
        axes.bar_label(bar, [label], padding=6, fontsize=9)
    axes.set_yticks(range(len(RACES)), RACES.values())
    axes.invert_yaxis()
    axes.set_xlim(0, axes.get_xlim()[1] * 1.5)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title("Times faster than transformers, per batch of torch tensors", loc="left")
    # Text stays text, and a run with the same figures gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
