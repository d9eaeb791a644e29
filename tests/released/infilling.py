"""Loaders of fill-in-the-middle over packs, which b2af036 planned with too little room.

To write the states, with that commit installed: PYTHONPATH=tests python -m released.infilling
"""

import itertools
import pathlib
import tempfile

import numpy as np

import fastcollate as fc
from released.inputs import Tokenizer

EOS, FIRST, PACK = Tokenizer.eos_token_id, 1000, 60
_TOKENS = np.arange(FIRST, FIRST + 16 * 40)
_TOKENS[np.random.default_rng(0).random(len(_TOKENS)) < 0.1] = EOS
TEXT = _TOKENS[_TOKENS != EOS].tolist()
CASES = ["rows", "repacked", "mixture", "stream"]


def _collator(tokenizer, rate):
    sentinels = {"prefix_token": 901, "suffix_token": 902, "middle_token": 903}
    return fc.DataCollatorForFillInTheMiddle(tokenizer, rate, layout=fc.Packed(), **sentinels)


def loader_of(case, rate):
    rows = fc.TokenRows.windows(_TOKENS, 16, eos_id=EOS)
    data = {"mixture": fc.mix([rows[:20], rows[20:]], [1, 1]), "stream": iter(rows)}.get(case, rows)
    collator = _collator(Tokenizer(), rate)
    collator.return_tensors = "np"
    options = {"window": 14, "sharded": False} if case == "stream" else {}
    return fc.Loader(data, collator, pack=PACK, shuffle=True, repack=case == "repacked", **options)


def trained(case, rate, folder, steps, checkpoint=None):
    """The tokens of text that an attached trainer's model gets. It saves at every step."""
    import datasets

    import trainers

    data = fc.TokenRows.windows(_TOKENS, 16, eos_id=EOS)
    if case == "stream":
        rows = [row | {"input_ids": row["input_ids"].tolist()} for row in map(dict, data)]
        data = datasets.Dataset.from_list(rows).to_iterable_dataset()
    model = trainers.model("LlamaForCausalLM", vocab_size=2000)
    options = {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}
    trainer = trainers.build(folder, model, _collator(trainers.tokenizer(), rate), data, **options)
    batches = trainers.watch(fc.attach(trainer, pack=PACK))
    trainer.train(checkpoint and str(checkpoint))
    return text_of(batches)


def text_of(batches):
    return [
        int(token) for batch in batches for token in batch["input_ids"].ravel() if token >= FIRST
    ]


if __name__ == "__main__":
    from released import checkpoints
    from released.stored import FOLDER_2
    from released.write import write_json

    results = {}
    for case in CASES:
        # Few documents are reordered at this rate, so no pack overflows.
        loader = loader_of(case, 0.01)
        batches = iter(loader)
        results[case] = {
            "seen": text_of(itertools.islice(batches, 3)),
            "state": loader.state_dict(),
        }
    for case in ("rows", "stream"):
        with tempfile.TemporaryDirectory() as folder:
            seen = trained(case, 0.01, folder, checkpoints.STEP)
            entry = checkpoints.read_state(pathlib.Path(folder))["stateful_callbacks"][
                "fastcollate"
            ]
        results[f"trainer of {case}"] = {"seen": seen, "entry": entry}
    write_json("infilling", results, FOLDER_2)
