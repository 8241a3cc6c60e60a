"""Learners that spend a budget of episodes, and fits to logged data."""

from torchlmdp.agent.agent import Agent
from torchlmdp.algorithms.auto import auto
from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.algorithms.baselines.lasso import EpochLasso, LassoFQI
from torchlmdp.algorithms.baselines.olive import OLIVE
from torchlmdp.algorithms.baselines.pcid import PCID
from torchlmdp.algorithms.lsvi_ucb_pp import LSVIUCBPlusPlus
from torchlmdp.algorithms.poem import POEM
from torchlmdp.algorithms.poem_discounted import DiscountedPOEM
from torchlmdp.algorithms.poem_published import PublishedPOEM
from torchlmdp.algorithms.presets import (
    LSVIUCB,
    DiscountedLSVI,
    GrownLSVI,
    SparseDiscountedLSVI,
    SparseLSVI,
)
from torchlmdp.logs.encoders import fit_encoder
from torchlmdp.logs.inputs import InputSelection, select_inputs
from torchlmdp.logs.logged import LoggedData, collect
from torchlmdp.logs.offline import OfflineFit, fit_offline
from torchlmdp.training.trainer import PathPoint

__all__ = [
    "LSVIUCB",
    "OLIVE",
    "PCID",
    "POEM",
    "Agent",
    "Algorithm",
    "DiscountedLSVI",
    "DiscountedPOEM",
    "EpochLasso",
    "GrownLSVI",
    "InputSelection",
    "LSVIUCBPlusPlus",
    "LassoFQI",
    "LoggedData",
    "OfflineFit",
    "PathPoint",
    "Progress",
    "PublishedPOEM",
    "SparseDiscountedLSVI",
    "SparseLSVI",
    "auto",
    "collect",
    "fit_encoder",
    "fit_offline",
    "select_inputs",
]
