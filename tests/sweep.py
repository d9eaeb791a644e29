"""Runs every family through every kind of padding.

As a script, it writes docs/reference/families.md:

    PYTHONPATH=tests python tests/sweep.py
"""

import textwrap
import warnings
import zlib
from pathlib import Path

import transformers
from tqdm import tqdm

import families
from steps import assert_same, forced_step, step

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "families.md"
# The padding, the width, and whether a label is predicted from padding.
BATCHES = [
    ("right", 14, False),
    ("left", 36, False),
    ("both", 20, False),
    ("holes", 28, True),
    ("none", 16, False),
    ("left", 16, True),
    ("right", 48, True),
]
TITLES = {
    "causal": "Causal language models",
    "masked": "Masked language models",
    "seq2seq": "Encoder-decoders",
    "classes": "Sequence classifiers",
    "tags": "Token classifiers",
    "choices": "Multiple choice",
}
# The other heads are swept for these families alone.
MAIN = {"albert", "bart", "bert", "bloom", "deberta-v2", "distilbert", "electra", "eurobert"}
MAIN |= {"gemma2", "gpt2", "llama", "longformer", "modernbert", "mpnet", "opt", "qwen3", "qwen3_5"}
MAIN |= {"roberta", "t5", "xlm", "xlm-roberta", "xlnet"}
CASES = [
    (head, family)
    for head, names in families.HEADS.items()
    for family in names
    if head in ("causal", "masked", "seq2seq") or family in MAIN
]
METHODS = {
    "prefix": "Padding and shared prefixes",
    "join": "Padding",
    "split": "Split by length",
    "plain": "Plain batch",
}


def best_method(head, family):
    """Asserts that all batches are exact. `None` if the family can't be built tiny, or run."""
    try:
        model = families.build(head, family)
        assert step(model, families.batch_of(head, "right", 20)).gradient.norm() > 0
    except Exception:
        return None
    # The families start with different batches, and go through them in either direction.
    number, used = zlib.crc32(family.encode()), set()
    start = number // 2 % len(BATCHES)
    for padding, width, labels_first in (BATCHES[start:] + BATCHES[:start])[:: 1 - number % 2 * 2]:
        batch = families.batch_of(head, padding, width, labels_first)
        expected = step(model, batch)
        found, report = forced_step(model, batch)
        # Most differ by 1e-6. Gemma 4's attention has no scale, which amplifies rounding.
        assert_same(found, expected, 5e-4, note=(head, family, padding, width))
        used |= report.used.keys()
    return next((method for method in METHODS if method in used), "plain")


def documented():
    """The page's method for each head and family."""
    found, heads = {}, {title: head for head, title in TITLES.items()}
    for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]:
        title, *paragraphs = section.strip().split("\n\n")
        for method, words in METHODS.items():
            for text in (one for one in paragraphs if one.startswith(f"**{words}:**")):
                names = text.partition(":**")[2].replace(",", " ").split()
                found |= {(heads[title], name): method for name in names}
    return found


def write_page():
    results = {case: best_method(*case) for case in tqdm(CASES)}
    parts = [PAGE.read_text(encoding="utf-8").partition("\n## ")[0].rstrip()]
    for head, title in TITLES.items():
        parts.append(f"## {title}")
        for method, words in METHODS.items():
            names = [name for (own, name), best in results.items() if (own, best) == (head, method)]
            line = f"**{words}:** {', '.join(names)}"
            parts += [textwrap.fill(line, 110, break_on_hyphens=False)] * bool(names)
    PAGE.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write_page()
