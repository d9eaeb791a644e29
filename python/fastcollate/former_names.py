"""Opens the pickles of older releases, which name internal modules that have since moved."""

from __future__ import annotations

import sys
from dataclasses import asdict
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from fastcollate.data.loader.loader import BatchSampler, Loader
from fastcollate.data.loader.old_plans import OldPlan
from fastcollate.data.loader.position import Position
from fastcollate.data.loader.settings import StepsAtWorldSize, count_steps
from fastcollate.data.loader.stream_sampler import StreamSampler
from fastcollate.data.mixture import Mixture
from fastcollate.data.token_files.token_rows import TokenRows


class _Record:
    """Stands in for an internal class. It only holds the attributes that were pickled."""

    def __new__(cls, *values: Any) -> _Record:
        record = super().__new__(cls)
        record.values = values  # type: ignore[attr-defined]  # Those of a named tuple.
        return record


class _Mixture:
    def __setstate__(self, old: dict[str, Any]) -> None:
        new = Mixture(old["_parts"], old["_weights"], old["_by"], old["_size"])
        _become(self, new)


class _Sampler:
    """Becomes the `batch_sampler` of a new `Loader` with the same arguments and position."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        position = old["_position"]
        arguments = {"collator": old["_collator"], "rank": old["_rank"]}
        if stream := old.get("_stream"):
            arguments |= {"data": stream._data, "sharded": old["_is_sharded"]}
            arguments["window"] = old.get("_window", stream.size)
        else:
            mixture = old.get("_mixture")
            arguments["data"] = _data_of(old["_source"]) if mixture is None else mixture
        loader = Loader(**arguments, **asdict(old["_settings"]))
        _become(self, BatchSampler(loader))
        _restore(loader, position)


def _become(old: object, new: object) -> None:
    """Changes `old` in place, since the pickle may already refer to it."""
    vars(old).update(vars(new))
    old.__class__ = type(new)


def _data_of(source: Any) -> Any:
    """The user's data behind a source of an older release."""
    if not isinstance(source, _Record):  # The slices of a `TokenRows`.
        return TokenRows._of(source)
    held = vars(source)
    if held["values"]:  # The sources of a cache were pickled as calls with its rows.
        return held["values"][0]
    if (arrow := held.get("_arrow")) is not None:
        return _data_of(arrow) if isinstance(arrow, _Record) else arrow._table
    return held["_data"] if "_data" in held else held["_dataset"]


def _restore(loader: Loader, old: Any) -> None:
    sampler, is_version_1 = loader._sampler, hasattr(old, "place")
    earlier = tuple(StepsAtWorldSize(*one.values) for one in getattr(old, "earlier", ()))
    position = Position(old.epoch, old.start, old.step, earlier=earlier)
    if isinstance(sampler, StreamSampler):
        position.loaded = getattr(old.place if is_version_1 else old, "loaded", None)
    elif old.start:
        is_by_ids = is_version_1 or old.is_on_old_plan
        position.old_plan = OldPlan(is_by_ids and sampler.sizes.has_plan_by_ids)
        settings, steps = sampler.settings, old.start - count_steps(earlier)
        last = StepsAtWorldSize(settings.world_size, settings.drop_last, steps)
        sampler.resume(position.resumed_at(old.start), last, is_undercounted=True)
        position = sampler.position
        position.step = old.step
    sampler.reset(position)


# Any public name can be had from each of these modules.
_MODULES = """
    arrow.dataset arrow.rows arrow.source batch caching.cache caching.fingerprints caching.rows
    collation.base collation.needs collation.packed collation.seeds collators.base
    collators.replies compaction errors
    gathering leaks.check leaks.report loader.delivery loader.device loader.grouping loader.loader
    loader.mixture loader.planner loader.position loader.progress loader.sampler loader.settings
    loader.sources loader.stream_sampler loader.widths loader.windows masking.seeds packing.dataset
    packing.losses packing.plan packing.settings packing.stream padding sources.arrow
    sources.indexed sources.joined sources.mapped sources.slices sources.tables sources.token_rows
    sources.windows sources.zero_copy trainer.report
"""
# Internal names that are still in use, by their old name or their old module and name.
_MOVED = {
    "masking.seeds:Stream": "collators.shared.mask_stream:MaskStream",
    "MaskStream": "collators.shared.mask_stream:MaskStream",
    "DatasetSource": "collators.inputs.arrow_tables:DatasetSource",
    "CachedRows": "data.caching.cached_rows:CachedRows",
    "Row": "data.caching.cached_rows:CachedRow",
    "loader.settings:Settings": "data.loader.settings:Settings",
    "packing.settings:Settings": "data.packing.pack_settings:PackSettings",
    "_WindowPacker": "data.packing.iterable_dataset:WindowPacker",
    "ZeroCopyDataset": "data.sources.zero_copy:ZeroCopyDataset",
    "Slices": "data.token_files.slices:Slices",
    "_reopen": "data.token_files.mapped:reopen",
    "Profile": "trainer.profiling.profile_report:Profile",
    "WayProfile": "trainer.profiling.profile_report:MethodProfile",
}
_RECORDS = """
    Delivery FormattedSource Groups IndexedSource JoinedSource Losses Needs Place Planner Position
    RowGroups RowStream Sizer Sizes Source Stint Stream TableSource _DecodedSource _NativeSource
"""
_STAND_INS: dict[str, object] = {
    **dict.fromkeys(_RECORDS.split(), _Record),
    "BatchSampler": _Sampler,
    "StreamSampler": _Sampler,
    "Mixture": _Mixture,
    # `Loader` takes the device that a `Mover` was made with.
    "Mover": lambda device: device,
}


def _find(module: str, name: str) -> Any:
    if moved := _MOVED.get(f"{module}:{name}") or _MOVED.get(name):
        new_module, _, new_name = moved.partition(":")
        return getattr(import_module(f"fastcollate.{new_module}"), new_name)
    if name in _STAND_INS:
        return _STAND_INS[name]
    for public in (sys.modules["fastcollate"], sys.modules["fastcollate.arrow"]):
        if name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'fastcollate.{module}' has no attribute {name!r}")


def register() -> None:
    """`pickle` imports the package before one of its modules, and then finds that module here."""
    modules = _MODULES.split()
    for name in {*modules, *(module.partition(".")[0] for module in modules)}:
        module = ModuleType(f"fastcollate.{name}")
        vars(module)["__getattr__"] = partial(_find, name)
        sys.modules.setdefault(module.__name__, module)
