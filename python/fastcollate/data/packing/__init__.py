"""Sequence packing. Only `dataset` and `plan` are imported here: the rest needs pyarrow."""

from fastcollate.data.packing.dataset import pack_dataset
from fastcollate.data.packing.plan import PackingPlan, plan_packing

__all__ = ["PackingPlan", "pack_dataset", "plan_packing"]
