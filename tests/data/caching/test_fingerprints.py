"""A fingerprint follows a tokenizer's content, and nothing else."""

import copy
import functools
import json
import os
import subprocess
import sys

import pytest
import tokenizers
import transformers
from transformers import AutoTokenizer

from fastcollate import fingerprint

WORDS = ["<unk>", "<pad>", "a", "b", "c", "ab", "bc"]


@functools.cache
def pretrained(name):
    return transformers.ByT5Tokenizer() if name == "bytes" else AutoTokenizer.from_pretrained(name)


def backend(words=WORDS, merges=(("a", "b"), ("b", "c"))):
    vocabulary = {word: index for index, word in enumerate(words)}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges), unk_token="<unk>"))


def small(**options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(**options), unk_token="<unk>", pad_token="<pad>"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small", "bytes"],
)
def test_use_and_a_reload_change_nothing(name, tmp_path):
    tokenizer = copy.deepcopy(pretrained(name))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<new>"]})
    before = fingerprint(tokenizer)
    tokenizer(["one two three four", "five"], truncation=True, max_length=4, padding=True)
    assert fingerprint(tokenizer) == before
    tokenizer.save_pretrained(tmp_path)
    assert fingerprint(AutoTokenizer.from_pretrained(tmp_path)) == before


def test_another_process_agrees(tmp_path):
    tokenizer = backend()
    tokenizer.add_special_tokens(["<x>", "<y>", "<z>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    script = (
        "import sys, fastcollate, tokenizers;"
        "print(fastcollate.fingerprint(tokenizers.Tokenizer.from_file(sys.argv[1])))"
    )
    command = [sys.executable, "-c", script, tmp_path / "tokenizer.json"]
    found = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert found.strip() == fingerprint(tokenizer)


CHANGES = {
    "added token": lambda t: t.add_tokens(["<new>"]),
    "added special token": lambda t: t.add_tokens(["<new>"], special_tokens=True),
    "stripping token": lambda t: t.add_tokens([tokenizers.AddedToken("<new>", lstrip=True)]),
    "pad token": lambda t: setattr(t, "pad_token", "<unk>"),
    "padding side": lambda t: setattr(t, "padding_side", "left"),
    "truncation side": lambda t: setattr(t, "truncation_side", "left"),
    "maximum length": lambda t: setattr(t, "model_max_length", 8),
    "chat template": lambda t: setattr(t, "chat_template", "{{ messages }}"),
}


@pytest.mark.parametrize("make", [small, transformers.ByT5Tokenizer])
def test_every_change_gives_another_fingerprint(make):
    found = {fingerprint(make()), fingerprint(make())}
    for change in CHANGES.values():
        change(tokenizer := make())
        found.add(fingerprint(tokenizer))
    assert len(found) == len(CHANGES) + 1


def test_vocabulary_merges_and_normalizer_count():
    lowering = small()
    lowering.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    swapped = small(words=[*WORDS[:2], "b", "a", *WORDS[4:]])
    reordered = small(merges=[("b", "c"), ("a", "b")])
    assert len(set(map(fingerprint, [small(), lowering, swapped, reordered]))) == 4


def test_the_merges_of_a_python_tokenizer_count(tmp_path):
    def make(merges):
        (tmp_path / "vocab.json").write_text(json.dumps({w: n for n, w in enumerate(WORDS)}))
        (tmp_path / "merges.txt").write_text(f"#version: 0.2\n{merges}")
        return transformers.CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt")

    assert fingerprint(make("a b\nb c\n")) == fingerprint(make("a b\nb c\n"))
    assert fingerprint(make("a b\nb c\n")) != fingerprint(make("b c\na b\n"))


def test_a_bare_tokenizers_truncation_is_a_setting_and_counts():
    truncating = backend()
    truncating.enable_truncation(4)
    assert fingerprint(truncating) != fingerprint(backend())


def test_what_has_no_readable_content_is_refused():
    with pytest.raises(ValueError, match="a str is not a tokenizer"):
        fingerprint("bert-base-uncased")
    custom = backend()
    custom.normalizer = tokenizers.normalizers.Normalizer.custom(object())
    with pytest.raises(ValueError, match="can't be read"):
        fingerprint(custom)


def test_whether_a_bare_tokenizer_splits_special_tokens_counts():
    whole, splitting = backend(), backend()
    splitting.encode_special_tokens = True
    assert fingerprint(whole) != fingerprint(splitting)


class Starting(transformers.ByT5Tokenizer):
    def __init__(self, add_bos_token=False, lowers=False):
        self.add_bos_token, self.lowers = add_bos_token, lowers
        super().__init__()


class Derived(Starting):
    def __init__(self, **options):
        super().__init__(**options)


@pytest.mark.parametrize("kind", [Starting, Derived])
def test_the_flags_and_inherited_options_of_a_python_tokenizer_count(kind):
    tokenizers = kind(), kind(), kind(add_bos_token=True), kind(lowers=True)
    assert len(set(map(fingerprint, tokenizers))) == 3
