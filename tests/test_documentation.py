"""The examples, the guides, the docstrings and the pages run, and give what they say."""

import ast
import doctest
import importlib
import importlib.metadata
import importlib.util
import inspect
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastcollate
from reference import shared

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fastcollate.__file__).parent
# What shows that code needs a package that one of the test environments lacks.
NEEDS = {
    "torch": r"(import|from) torch\b|Trainer\(|LMHeadModel\(|ForMaskedLM\(",
    "tensorflow": r"import keras\b|\.to_tf_dataset\(",
    "jax": r"import jax\b",
    "trl": r"from trl\b",
}


def read(path):
    return path.read_text(encoding="utf-8")


def missing_for(code):
    needed = [name for name, sign in NEEDS.items() if re.search(sign, code)]
    return [name for name in needed if not importlib.util.find_spec(name)]


def skip_unless_runnable(code):
    if missing := missing_for(code):
        pytest.skip(f"needs {missing[0]}")


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


PRINTS = {
    "demo": r"masked LM .*×   equal but for the masks",
    "embedding_pairs": "4 of 4 matched",
    "gather_evaluation": "5 of 5 match",
    "streaming": r"step 40: loss 0\.\d+, packs (99|100)\.\d% full",
    "text_to_model": r"loss 6\.\d+ at the first step, [0-4]\.\d+ at the last",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, capsys):
    skip_unless_runnable(read(path))
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(PRINTS[path.stem], capsys.readouterr().out)


SCRIPTS = {
    "switch.py": r"All \d+ batches are equal",
    "faster.py": r"Padding +60%.*stock: .* loss (0\.\d{4})\ncompact: .* loss \1",
    "chat.py": r"⟦Try Paris!<\|im_end\|>↵⟧.*no label on the EOS +0 .*Answer: Try \w+!",
    "preferences.py": r"wins in 100% of the pairs",
    "grpo.py": r"Steps: 1",
    "score.py": r"\['Paris', 'Washington', 'Tokyo'\]\nThe layers skipped [5-8]\d%",
    "retrieval.py": r'The "break" statement\ncompact skips the padding',
    "masked.py": r"⟦<mask>→.*no label at all +0 .*stay apart.*"
    r"from 10\.\d to [0-8]\.\d\. Resumed, the weights are the same: True",
    "train.py": r"step 20, epoch 0, 2 ranks.*\nstep 30, .* 1 ranks.*step 40, epoch 0, .* [0-5]\.",
    "images.py": r"It sees: red green blue yellow",
    "speech.py": r"'HORSE', 'CAT', 'OX'",
    "fit.py": r"Keras: loss 0\.[0-4]",
    "step.py": r"\A(Compiling [^\n]*\n){2}JAX: loss 0\.[01]",
    "own.py": r"0\.5, 0\.0, 0\.0\]\].*\[1, 0, 0, 0, 0\]\].*masked: one two three\n.*\[-1, -1\]\]\]",
}
# The scripts of a guide, and then the commands that run them.
RECIPE = re.compile(r'^(```python title=".*?)^```sh\n(.*?)^```', re.MULTILINE | re.DOTALL)
SCRIPT = re.compile(r'^```python title="(.*?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)
RECIPES = [
    pytest.param(dict(SCRIPT.findall(text)), commands, id=SCRIPT.findall(text)[-1][0])
    for page in sorted(ROOT.glob("docs/guides/*.md"))
    for text, commands in RECIPE.findall(read(page))
]
PROGRAMS = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}


@pytest.mark.slow
@pytest.mark.parametrize(("scripts", "commands"), RECIPES)
def test_a_guide_works_as_it_is_written(scripts, commands):
    install, *runs = map(shlex.split, commands.splitlines())
    extras = importlib.metadata.metadata("fastcollate").get_all("Provides-Extra")
    assert set(re.findall(r"\w+", install[2])) <= set(extras)
    skip_unless_runnable("".join(scripts.values()))
    for name, code in scripts.items():
        Path(name).write_text(code, encoding="utf-8")
    printed = ""
    for program, *arguments in runs:
        ended = subprocess.run([*PROGRAMS[program], *arguments], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        # Our warnings point at the caller's line.
        assert not re.findall(rf"/(?:{'|'.join(scripts)}):\d+: \w*Warning.*", ended.stderr)
        printed += ended.stdout
    assert re.search(SCRIPTS[name], printed, re.DOTALL), printed


def test_every_script_is_in_a_guide():
    assert {recipe.id for recipe in RECIPES} == set(SCRIPTS)


def modules_with(text):
    paths = (path for path in sorted(PACKAGE.rglob("*.py")) if text in read(path))
    names = (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths)
    return [name.removesuffix(".__init__") for name in names]


def load(name):
    if name == "fastcollate.ray":
        pytest.importorskip("ray")
    return importlib.import_module(name)


def docstrings_of(module, names):
    """From the source, since `doctest` passes over whatever has a public `__module__`."""
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, kinds) and (text := ast.get_docstring(node)):
            name, line = getattr(node, "name", module.__name__), node.body[0].lineno
            yield doctest.DocTestParser().get_doctest(text, names, name, module.__file__, line)


@pytest.mark.parametrize("name", modules_with(">>>"))
def test_the_docstrings_of_a_module_are_true(name):
    """They may use the package's public names, `np` and two tokenizers without importing them."""
    names = {public: getattr(fastcollate, public) for public in fastcollate.__all__}
    names |= {"np": np, "tokenizer": shared("bert"), "t5_tokenizer": shared("t5")}
    module, runner = load(name), doctest.DocTestRunner(verbose=False)
    for test in docstrings_of(module, names | vars(module)):
        if not missing_for(test.docstring or ""):
            runner.run(test)
    if runner.tries == 0:
        skip_unless_runnable(inspect.getsource(module))
    assert (runner.failures, runner.tries > 0) == (0, True)


@pytest.mark.parametrize("name", modules_with("\n__all__ = "))
def test_every_public_name_has_an_example_that_is_run(name):
    module, lacking = load(name), []
    # `DataCollator` is the alias of a type, which can have no docstring.
    for public in set(module.__all__) - {"DataCollator"}:
        examples = doctest.DocTestParser().get_examples(getattr(module, public).__doc__ or "")
        run = [example for example in examples if not example.options.get(doctest.SKIP)]
        # `PackingPlan` is shown through the function that makes one.
        shown = {"PackingPlan": "plan_packing"}.get(public, public)
        if not any(re.search(rf"\b{shown}\b", example.source) for example in run):
            lacking.append(public)
    assert lacking == []


@pytest.mark.parametrize("name", modules_with("\n__all__ = "))
def test_every_public_method_has_a_docstring(name):
    module = load(name)
    classes = filter(inspect.isclass, (getattr(module, public) for public in module.__all__))
    lacking = {
        f"{kind.__name__}.{method}"
        for public in classes
        for kind in public.__mro__
        if kind.__module__.startswith("fastcollate")
        for method, value in vars(kind).items()
        if not method.startswith("_")
        and (inspect.isfunction(value) or isinstance(value, property))
        and not inspect.getdoc(value)
    }
    assert sorted(lacking) == []


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def on_pages_with(text):
    pages = [page for page in PAGES if text in read(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@on_pages_with("```python\n")
def test_the_code_on_a_page_runs(page, capsys):
    """Blocks marked `python` run in order. One marked `output` is what the one before printed."""
    blocks = [block for block in BLOCK.findall(read(page)) if block[0] in ("python", "output")]
    # Later blocks may build on the first. One that needs another framework is left out alone.
    skip_unless_runnable(blocks[0][1])
    names, printed = {"__name__": "__main__"}, None
    for kind, text in blocks:
        if kind == "output":
            assert printed in (None, text)
        elif missing_for(text):
            printed = None
        else:
            exec(compile(text, page.name, "exec"), names)
            printed = capsys.readouterr().out


@on_pages_with("```py\n")
def test_the_fragments_on_a_page_compile_and_import_what_exists(page):
    """A block marked `py` needs something that a test should not start, such as a cluster."""
    for code in (text for kind, text in BLOCK.findall(read(page)) if kind == "py"):
        for node in ast.walk(ast.parse(code, page.name)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastcollate"):
                assert {alias.name for alias in node.names} <= set(load(node.module).__all__)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@on_pages_with("](")
def test_the_links_on_a_page_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", BLOCK.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
