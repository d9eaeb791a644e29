"""`compact` in a loop of the user's."""

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers

import fastcollate as fc
from compacting import JOBS, RAGGED, counting, gradient_of, long_batch, model_of, sharp, uneven


def ragged_batch(job):
    _, _, collator, columns, _ = JOBS[job]
    rows = uneven(64, **columns | {"longest": 20}).to_list()
    rows[::32] = uneven(8, **columns | {"longest": 400}).to_list()[::4]
    return collator()(rows)


def assert_same_step(network, batch, parts=None):
    """Gives the share of the work that is left."""
    with counting() as plain:
        loss = network(**batch).loss
    loss.backward()
    expected, total, work = gradient_of(network), 0.0, 0
    for part, weight in parts or fc.compact(network, batch):
        with counting() as counts:
            weighted = network(**part).loss * weight
        weighted.backward()
        total, work = total + weighted.item(), work + sum(counts)
    assert total == pytest.approx(loss.item(), rel=1e-5)
    assert gradient_of(network) == pytest.approx(
        expected, abs=1e-5 * float(abs(expected).max()) + 1e-6
    )
    return work / sum(plain)


@pytest.mark.parametrize("job", JOBS)
def test_the_weighted_losses_are_the_batchs(job):
    batch = ragged_batch(job)
    before = {name: column.clone() for name, column in batch.items()}
    assert assert_same_step(model_of(job), batch) < 0.4
    torch.testing.assert_close(dict(batch), before)


@pytest.mark.parametrize("job", JOBS)
def test_parts_that_were_put_in_a_list_are_still_right(job):
    network, batch = model_of(job), ragged_batch(job)
    assert_same_step(network, batch, list(fc.compact(network, batch)))


@pytest.mark.slow
def test_seeded_batches_of_any_shape():
    rng, network = np.random.default_rng(0), model_of("masked")
    shares = []
    for _ in range(12):
        lengths = np.clip(rng.lognormal(3, 1.3, rng.integers(1, 40)), 20, 500).astype(int)
        shares.append(assert_same_step(network, long_batch(lengths)))
    assert min(shares) < 0.3


def test_the_whole_batch_is_yielded_once():
    batch = long_batch(RAGGED)
    ((part, weight),) = fc.compact(model_of("masked"), batch)
    assert (weight, list(part)) == (1.0, list(batch))
    assert all(part[name] is batch[name] for name in batch)


class WeightedClasses(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask)
        output.loss = torch.nn.functional.cross_entropy(
            output.logits, labels, torch.tensor([1.0, 9.0])
        )
        return output


def test_a_loss_of_the_users_is_computed_on_the_whole_batch():
    network, batch = WeightedClasses(model_of("classes").config), ragged_batch("classes")
    # The check sees one class only, so it can't notice the weights.
    assert_same_step(network, batch | {"labels": torch.zeros_like(batch["labels"])})
    assert assert_same_step(network, batch) < 0.4


def test_the_check_keeps_gradients_that_have_accumulated():
    network, batch = model_of("masked"), long_batch(RAGGED)
    network(**batch).loss.backward()
    before = [part.grad.clone() for part in network.parameters()]
    for part, _ in fc.compact(network, batch):
        network(**part)
    torch.testing.assert_close([part.grad for part in network.parameters()], before, atol=0, rtol=0)


def test_evaluation_needs_no_gradient():
    network, batch = model_of("masked").eval(), long_batch(RAGGED)
    with torch.inference_mode():
        parts = [network(**part).loss * weight for part, weight in fc.compact(network, batch)]
        assert sum(parts).item() == pytest.approx(network(**batch).loss.item(), rel=1e-5)


def test_a_loop_that_is_left_early_leaves_no_trace_and_keeps_no_model():
    network = sharp("BertForMaskedLM")
    for _ in fc.compact(network, long_batch(RAGGED)):
        assert "forward" in vars(network)
        break
    assert not any("forward" in vars(part) for part in network.modules())
    alive = weakref.ref(network)
    del network
    gc.collect()
    assert alive() is None


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(ValueError, match="takes a torch model, not a dict"):
        fc.compact({}, long_batch([9]))
    for rows in ([{"input_ids": [7]}], {"input_ids": np.ones((1, 1))}):
        with pytest.raises(ValueError, match="collate the rows first, with return_tensors='pt'"):
            fc.compact(model_of("masked"), rows)
