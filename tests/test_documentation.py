"""The examples and the docstrings run, and give what they say."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fastcollate
from reference import shared

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
FRAMEWORKS = ("torch", "keras", "jax")
PRINTS = {
    "demo": r"masked LM .*×   equal but for the masks",
    "embedding_pairs": "4 of 4 matched",
    "gather_evaluation": "5 of 5 match",
    "jax_step": r"loss 0\.[01]",
    "packing": r"(?s)see each other.*step  0: shape \(4, ",
    "speech": r"'CAT', 'HORSE', 'OX'",
    "streaming": r"step 40: loss 0\.\d+, packs (99|100)\.\d% full",
    "tensorflow_keras": r"loss 0\.[0-4]",
    "text_to_model": r"loss 6\.\d+ at the first step, [0-4]\.\d+ at the last",
    "torch_loader": r"loss 0\.\d+",
    "trainer": r"(?s)from 10\.\d to [0-8]\.\d.*the same weights",
}


def skip_without_frameworks(code):
    for name in FRAMEWORKS:
        if re.search(rf"^(import|from) {name}\b", code, re.MULTILINE):
            pytest.importorskip(name)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(path, capsys):
    skip_without_frameworks(path.read_text())
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(PRINTS[path.stem], capsys.readouterr().out)


PACKAGE = Path(fastcollate.__file__).parent
DOCUMENTED = sorted(path for path in PACKAGE.rglob("*.py") if ">>>" in path.read_text())


@pytest.mark.parametrize("source", DOCUMENTED, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_the_docstrings_of_a_module_are_true(source):
    parts = source.relative_to(PACKAGE.parent).with_suffix("").parts
    name = ".".join(parts).removesuffix(".__init__")
    if "torch" in " ".join(re.findall(">>> .*", source.read_text())):
        pytest.importorskip("torch")
    names = {public: getattr(fastcollate, public) for public in fastcollate.__all__}
    names |= {"np": np, "tokenizer": shared("bert"), "t5_tokenizer": shared("t5")}
    module = importlib.import_module(name)
    result = doctest.testmod(module, globs=names | vars(module))
    assert (result.failed, result.attempted > 0) == (0, True)


ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.stem
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    """Blocks marked `python` run in order and hold their own assertions; `py` marks a fragment."""
    code = "\n".join(BLOCK.findall(page.read_text()))
    skip_without_frameworks(code)
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
