"""Draws the README's charts from the figures of one run."""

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
JOBS = {
    "real text": "classify real text, MiniLM",
    "masked": "masked LM, DistilBERT",
    "system prompt": "chat with a long system prompt, SmolLM2",
    "GSM8K three-shot": "SFT on three-shot GSM8K, SmolLM2",
    "GSM8K pairs": "DPO on GSM8K, SmolLM2",
    "GSM8K chats": "GSM8K chats, SmolLM2",
    "no waste": "rows with no waste, SmolLM2",
}


def draw_collation(times, path):
    """`times` has the seconds of each contender, under the title of its race."""
    bars = {}
    for title, name in RACES.items():
        ours, theirs = times[title][OURS], times[title][THEIRS]
        label = f"{theirs / ours:.0f}× ({ours * 1e6:,.0f} µs against {theirs * 1e6:,.0f})"
        bars[name] = theirs / ours, label
    _draw("Times faster than transformers, per batch of torch tensors", bars, path)


def draw_training(lines, path):
    """`lines` has the cells of each job in test_training.py's table."""
    bars = {}
    for job, name in JOBS.items():
        gain = float(lines[job]["compact"].removesuffix("×"))
        bars[name] = (
            gain,
            f"{gain:.1f}× ({lines[job]['Unique']} of the positions are unique tokens)",
        )
    _draw("Times faster than a stock Trainer, per step", bars, path)


def _draw(title, bars, path):
    figure = Figure(figsize=(8, 0.6 + 0.375 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for line, (ratio, label) in enumerate(bars.values()):
        bar = axes.barh(line, ratio, height=0.65, color="#c8501e")
        axes.bar_label(bar, [label], padding=6, fontsize=9)
    axes.set_yticks(range(len(bars)), bars)
    axes.invert_yaxis()
    axes.set_xlim(0, axes.get_xlim()[1] * 1.5)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(title, loc="left")
    # Text stays text, and a run with the same figures gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
