"""sentence-transformers' models in a block, and its trainers under `attach` and `profile`."""

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as pair_losses
from sentence_transformers.sentence_transformer import losses, modules

import fastcollate as fc
from compacting import counting
from families import build
from trainers import DESCENT, weights
from trl_trainers import WORDS, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


def sentences(seed, count=16):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, 40 if n % 4 == 0 else 3 + n % 5)) for n in range(count)]


def saved(folder, head, family, **changes):
    build(head, family, pad_token_id=0, **changes).save_pretrained(folder)
    chat = tokenizer()
    chat.model_input_names = ["input_ids", "attention_mask"]
    chat.save_pretrained(folder)
    return str(folder)


def embedder(folder, pooling="mean", family="bert", **changes):
    transformer = modules.Transformer(saved(folder, "tags", family, **changes))
    return st.SentenceTransformer(
        modules=[transformer, modules.Pooling(32, pooling), modules.Normalize()]
    )


def cross_encoder(folder, **changes):
    return st.CrossEncoder(saved(folder, "classes", "bert", num_labels=1, **changes))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", "weightedmean"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_encode(family, pooling, side, tmp_path):
    model = embedder(tmp_path, pooling, family)
    model.tokenizer.padding_side = side
    with fc.compacting(model) as report:
        found = model.encode(sentences(0))
    assert found == pytest.approx(model.encode(sentences(0)), abs=1e-5)
    assert report.skipped > 0.5


def test_predict_and_rank(tmp_path):
    model, pairs = cross_encoder(tmp_path), list(zip(sentences(0), sentences(1), strict=True))
    with fc.compacting(model) as report:
        scores, ranked = model.predict(pairs), model.rank("w1 w2", sentences(1))
    assert scores == pytest.approx(model.predict(pairs), abs=1e-5)
    assert ranked == [pytest.approx(one, abs=1e-5) for one in model.rank("w1 w2", sentences(1))]
    assert report.skipped > 0.5


def test_a_causal_reranker_computes_its_query_once(tmp_path):
    from sentence_transformers.cross_encoder.modules import LogitScore

    transformer = modules.Transformer(
        saved(tmp_path, "causal", "qwen3"), transformer_task="text-generation"
    )
    model = st.CrossEncoder(modules=[transformer, LogitScore(5, 6)])
    assert model.tokenizer.padding_side == "left"
    query, passages = (
        " ".join(WORDS[:20]),
        [f"{word} {text}" for word, text in zip(WORDS, sentences(1), strict=False)],
    )
    with fc.compacting(model) as report:
        ranked = model.rank(query, passages)
    assert ranked == [pytest.approx(one, abs=1e-5) for one in model.rank(query, passages)]
    assert report.computed == 20 + sum(len(text.split()) for text in passages)


class OwnLoss(torch.nn.Module):
    """It reads the padding."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features, _labels):
        return self.model(features[0])["token_embeddings"][..., 0].mean()


IN_BATCH = losses.MultipleNegativesRankingLoss
# What makes the model and the loss, and whether the rows have a label.
LOSSES = {
    "in-batch negatives": (embedder, IN_BATCH, False),
    "cached": (
        embedder,
        lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4),
        False,
    ),
    "matryoshka": (
        embedder,
        lambda model: losses.MatryoshkaLoss(model, IN_BATCH(model), [32, 8]),
        False,
    ),
    "all layers": (embedder, lambda model: losses.AdaptiveLayerLoss(model, IN_BATCH(model)), False),
    "softmax": (embedder, lambda model: losses.SoftmaxLoss(model, 32, 2), True),
    "own": (embedder, OwnLoss, False),
    "pairs": (cross_encoder, pair_losses.BinaryCrossEntropyLoss, True),
    "cached pairs": (
        cross_encoder,
        lambda model: pair_losses.CachedMultipleNegativesRankingLoss(model, 2, mini_batch_size=8),
        False,
    ),
}


def trainer_of(name, folder, **changes):
    make_model, make_loss, has_labels = LOSSES[name]
    model, rows = make_model(folder, **changes), {"query": sentences(0), "answer": sentences(1)}
    rows = Dataset.from_dict(rows | ({"label": [0, 1] * 8} if has_labels else {}))
    kind = type(model).__name__
    options = DESCENT | {
        "learning_rate": 0.05,
        "per_device_train_batch_size": 8,
        "num_train_epochs": 1,
    }
    options |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = getattr(st, f"{kind}TrainingArguments")(str(folder), **options)
    transformers.set_seed(0)
    return getattr(st, f"{kind}Trainer")(model, arguments, rows, rows, loss=make_loss(model))


@pytest.mark.parametrize("name", LOSSES)
def test_a_trainer_keeps_its_collator_its_weights_and_its_evaluation(name, tmp_path):
    def run(compact):
        trainer = trainer_of(name, tmp_path)
        collator = trainer.data_collator
        (fc.attach(trainer, compact=True) if compact else trainer).train()
        assert trainer.data_collator is collator
        trainer.evaluate()
        with counting() as work:
            return weights(trainer), trainer.evaluate()["eval_loss"], sum(work)

    ours, theirs = run(True), run(False)
    assert ours[0] == pytest.approx(theirs[0], abs=2e-5)
    assert ours[1] == pytest.approx(theirs[1], rel=1e-4)
    assert ours[2] == theirs[2] if name == "own" else ours[2] < 0.7 * theirs[2]


@pytest.mark.parametrize("name", ["cached", "cached pairs"])
def test_a_cached_loss_repeats_its_dropout_in_the_backward_pass(name, tmp_path):
    trainer = trainer_of(name, tmp_path, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    passes = {False: [], True: []}

    def record(_module, _args, output):
        passes[torch.is_grad_enabled()].append(
            output.get("sentence_embedding", output.get("scores")).detach()
        )

    trainer.model.register_forward_hook(record)
    with counting() as counts:
        fc.attach(trainer, compact=True).train()
    assert len(passes[True]) == len(passes[False]) > 2
    torch.testing.assert_close(passes[True], passes[False])
    assert any(count % 4 for count in counts)


@pytest.mark.parametrize("name", ["cached", "softmax", "pairs"])
def test_profile_changes_nothing(name, tmp_path):
    trainer, stock = trainer_of(name, tmp_path), trainer_of(name, tmp_path)
    found = fc.profile(trainer)
    assert (found.padding > 0.4, found.ways["join"].gradient_difference < 1e-4) == (True, True)
    assert all(weight.grad is None for weight in trainer.loss.parameters())
    eval(found.call, {"fastcollate": fc, "trainer": trainer}).train()
    stock.train()
    assert weights(trainer) == pytest.approx(weights(stock), abs=2e-5)


def test_a_budget_is_refused(tmp_path):
    with pytest.raises(ValueError, match="unless compact=True is its only argument"):
        fc.attach(trainer_of("pairs", tmp_path), max_tokens=100, compact=True)
