"""Modules over feature tensors: bonuses, ridge values, the emulator and Greedy Cover."""

from torchlmdp.heads.cover import Cover, GreedyCover
from torchlmdp.heads.cover_head import CoverHead
from torchlmdp.heads.elliptical import EllipticalBonus, EpisodicBonus
from torchlmdp.heads.emulator import Emulator, EmulatorQuality
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.ridge import RidgeQ

__all__ = [
    "Cover",
    "CoverHead",
    "EllipticalBonus",
    "Emulator",
    "EmulatorQuality",
    "EpisodicBonus",
    "GreedyCover",
    "LSVIHead",
    "RidgeQ",
]
