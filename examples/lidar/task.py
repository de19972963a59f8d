"""What a model learns: the user's classes, and the fields of a scan that it sees."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

GROUND, VEGETATION, BUILDING, BRIDGE = 2, (3, 4, 5), 6, 17
"""ASPRS codes."""
NEVER_CLASSIFIED, UNCLASSIFIED, LOW_NOISE, HIGH_NOISE = 0, 1, 7, 18
NOISE = LOW_NOISE, HIGH_NOISE
UNSCORED = -1
OTHER = "other"
DEFAULT_CLASSES = {"ground": [GROUND], "vegetation": [5, 3, 4], "building": [BUILDING]}


class InputError(Exception):
    """Something that the user can put right."""


def parse_classes(texts: list[str]) -> dict[str, list[int]]:
    """Read `--classes`: words such as `vegetation=5,3,4`, and `other`."""
    classes: dict[str, list[int]] = {}
    for text in texts:
        name, _, listed = (f"{OTHER}={UNCLASSIFIED}" if text == OTHER else text).partition("=")
        words = listed.split(",")
        if not name or not all(word.isdecimal() and int(word) < 256 for word in words):
            raise InputError(f"--classes takes NAME=CODE,CODE with codes from 0 to 255, or '{OTHER}'; got '{text}'")
        if name in classes:
            raise InputError(f"--classes names '{name}' twice")
        classes[name] = [int(word) for word in words]
    codes = [code for listed in classes.values() for code in listed]
    if repeated := sorted({code for code in codes if codes.count(code) > 1}):
        raise InputError(f"--classes gives code {repeated[0]} twice")
    if len(classes) < 2:
        raise InputError(f"--classes needs at least two classes; add '{OTHER}' for all remaining points")
    return classes


def parse_features(names: list[str]) -> list[str]:
    """Read `--features`: names of dimensions, and `rgb` for the three colours."""
    if forbidden := {"classification", "pos", "row"} & set(names):
        raise InputError(f"--features cannot take '{forbidden.pop()}'")
    return [each for name in names for each in (["red", "green", "blue"] if name.lower() == "rgb" else [name])]


@dataclass
class Task:
    classes: dict[str, list[int]]
    """Each class's ASPRS codes. The first is the one that is written."""
    features: list[str] = field(default_factory=list)
    """Dimensions of the LAS file that the model sees."""
    mean: list[float] = field(default_factory=list)
    spread: list[float] = field(default_factory=list)
    """With `mean`, of each column of those dimensions in the training scans."""

    def labels(self, codes: Tensor) -> Tensor:
        """The class of each ASPRS code, or `UNSCORED`."""
        table = torch.full((256,), list(self.classes).index(OTHER) if OTHER in self.classes else UNSCORED)
        table[NEVER_CLASSIFIED] = UNSCORED
        for label, listed in enumerate(self.classes.values()):
            table[listed] = label
        return table[codes.long()]

    def label(self, code: int) -> int:
        return int(self.labels(torch.tensor(code)))

    def codes(self) -> Tensor:
        """The ASPRS code that is written for each class."""
        return torch.tensor([listed[0] for listed in self.classes.values()], dtype=torch.uint8)

    def noise_label(self) -> int:
        """The class that lists a code for noise, or `UNSCORED`."""
        named = (label for label, listed in enumerate(self.classes.values()) if set(listed) & set(NOISE))
        return next(named, UNSCORED)

    def calibrate(self, fields: Tensor) -> None:
        """Take `mean` and `spread` from the `(N, F)` fields of the training scans."""
        fields = fields.double().nan_to_num(torch.nan, torch.nan, torch.nan)
        mean = fields.nanmean(0).nan_to_num()
        spread = (fields - mean).square().nanmean(0).sqrt()
        self.mean, self.spread = mean.tolist(), spread.where(spread > 0, 1).tolist()

    def standardised(self, fields: Tensor) -> Tensor:
        """`(N, F)` fields as the model's inputs. A missing value counts as the mean."""
        return ((fields - torch.tensor(self.mean)) / torch.tensor(self.spread)).nan_to_num().clamp(-5, 5)
