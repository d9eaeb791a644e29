"""Rows from GSM8K (Cobbe et al. 2021, MIT licence).

The environment variable FASTCOLLATE_GSM8K names a folder with train.jsonl and
example_model_solutions.jsonl from OpenAI's repository grade-school-math.
"""

import json
import os
from pathlib import Path

import pytest


def skip_if_missing():
    if "FASTCOLLATE_GSM8K" not in os.environ:
        pytest.skip("set FASTCOLLATE_GSM8K to the folder with its files")


def read(name):
    text = (Path(os.environ["FASTCOLLATE_GSM8K"]) / f"{name}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def solved():
    """Each question, with four models' solutions and whether each is right."""
    rows = read("example_model_solutions")
    return [
        (row["question"], [one for one in row.values() if isinstance(one, dict)]) for row in rows
    ]


def prompt(question, shots):
    examples = (
        f"Question: {one['question']}\nAnswer: {one['answer']}" for one in read("train")[:shots]
    )
    return "\n\n".join([*examples, f"Question: {question}\nAnswer:"])


def _labelled(prompt_ids, answer_ids):
    return {"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids}


def _chat(question, tokenizer):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def _answer(text, tokenizer):
    return [*tokenizer(text).input_ids, tokenizer.eos_token_id]


def chats(count, tokenizer):
    return [
        _labelled(_chat(row["question"], tokenizer), _answer(row["answer"], tokenizer))
        for row in read("train")[:count]
    ]


def pairs(count, tokenizer):
    """A right solution and a wrong one."""
    found = []
    for question, solutions in solved():
        texts = {one["is_correct"]: _answer(one["solution"], tokenizer) for one in solutions}
        if len(texts) == 2:
            answers = {"chosen_ids": texts[True], "rejected_ids": texts[False]}
            found.append({"prompt_ids": _chat(question, tokenizer), **answers})
    return found[:count]


def groups(count, tokenizer):
    """Four solutions to each question, five-shot."""
    return [
        _labelled(
            tokenizer(prompt(question, 5)).input_ids, _answer(f" {one['solution']}", tokenizer)
        )
        for question, solutions in solved()[: count // 4]
        for one in solutions
    ]


def three_shot(count, tokenizer):
    return [
        _labelled(
            tokenizer(prompt(row["question"], 3)).input_ids, _answer(f" {row['answer']}", tokenizer)
        )
        for row in read("train")[3 : 3 + count]
    ]
