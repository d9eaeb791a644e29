import pytest

import fastcollate as fc
from reference import assert_same
from tiny import TOKENIZER


@pytest.mark.slow
def test_ray_hands_a_collator_arrow_tables(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Makes a node take the loopback address, and not look for its own on the network.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file Ray asks cloud metadata servers where it runs, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    ray = pytest.importorskip("ray")
    import pyarrow as pa

    from fastcollate.ray import ArrowCollate

    rows = [{"input_ids": [n + 2] * (1 + n % 4), "label": n, "text": str(n)} for n in range(10)]
    collator, seen = fc.DataCollatorWithPadding(TOKENIZER), set()

    def collate(table):
        seen.add(type(table))
        return collator(table)

    ray.init(
        "local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=10**8,
        _node_ip_address="127.0.0.1",
    )
    try:
        data = ray.data.from_arrow(pa.Table.from_pylist(rows))
        batches = list(data.iter_torch_batches(batch_size=4, collate_fn=ArrowCollate(collate)))
    finally:
        ray.shutdown()
    assert seen == {pa.Table}
    for start, batch in zip((0, 4, 8), batches, strict=True):
        assert_same(batch, collator(rows[start : start + 4]))
