"""The choices that decide what a packed dataset holds."""

from dataclasses import dataclass

STRATEGIES = ("bfd", "bfd_split", "wrapped")


@dataclass(frozen=True)
class PackSettings:
    seq_length: int
    strategy: str
    position_ids: bool

    @property
    def added_columns(self) -> list[str]:
        added = {"seq_lengths": self.strategy != "wrapped", "position_ids": self.position_ids}
        return [name for name, wanted in added.items() if wanted]
