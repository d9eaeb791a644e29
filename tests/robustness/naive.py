"""The plainest collators that could work: lists in, lists out."""

from dataclasses import dataclass

_PADS = {"labels": -100, "special_tokens_mask": 1, "word_ids": -1, "offset_mapping": [0, 0]}


@dataclass
class Naive:
    pad_id: int = 0
    side: str = "right"
    multiple: int = 1
    limit: int | None = None
    cut: str = "right"

    def pad(self, cells, value):
        if self.limit is not None:
            start = -self.limit if self.cut == "left" else 0
            cells = [cell[start:][: self.limit] for cell in cells]
        width = max(map(len, cells))
        while width % self.multiple:
            width += 1
        if self.side == "left":
            return [[value] * (width - len(cell)) + cell for cell in cells]
        return [cell + [value] * (width - len(cell)) for cell in cells]

    def padding(self, rows):
        rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
        pads = {"input_ids": self.pad_id, **_PADS}
        return {
            name: self.pad(cells, pads.get(name, 0)) if isinstance(cells[0], list) else cells
            for name, cells in stack(rows).items()
        }

    def choices(self, rows):
        count = len(rows[0]["input_ids"])
        flat = self.padding([{"input_ids": ids} for row in rows for ids in row["input_ids"]])
        starts = range(0, count * len(rows), count)
        return {name: [cells[at : at + count] for at in starts] for name, cells in flat.items()}

    def causal(self, rows):
        batch = self.padding(rows)
        labels = [[-100 if n == self.pad_id else n for n in ids] for ids in batch["input_ids"]]
        batch.pop("special_tokens_mask", None)
        batch.pop("offset_mapping", None)
        return {**batch, "labels": labels}


def stack(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def flatten(rows):
    ids, labels, positions = [], [], []
    for row in rows:
        mask = row.get("attention_mask", [1] * len(row["input_ids"]))
        for position, at in enumerate(at for at, flag in enumerate(mask) if flag):
            ids.append(row["input_ids"][at])
            labels.append(row.get("labels", row["input_ids"])[at] if position else -100)
            positions.append(position)
    return {"input_ids": [ids], "labels": [labels], "position_ids": [positions]}
