"""Featurizers, fixed and learned, and the gates and penalties that make them sparse."""

from torchlmdp.features.base import Crossed, Encoder, Featurizer
from torchlmdp.features.checker import check_featurizer
from torchlmdp.features.conjunctions import Conjunctions
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.gate import Gate
from torchlmdp.features.grown import GrownConjunctions
from torchlmdp.features.joined import concat
from torchlmdp.features.learned import CNN, MLP, Learned, Softmax
from torchlmdp.features.local import RadialBasis, Tiles
from torchlmdp.features.observed import Identity, OneHot, PerAction
from torchlmdp.features.penalties import GroupLasso, GroupMCP, SparseGroupLasso
from torchlmdp.features.polynomial import Polynomial

__all__ = [
    "CNN",
    "MLP",
    "Conjunctions",
    "Crossed",
    "Encoder",
    "Featurizer",
    "Fourier",
    "Gate",
    "GroupLasso",
    "GroupMCP",
    "GrownConjunctions",
    "Identity",
    "Learned",
    "OneHot",
    "PerAction",
    "Polynomial",
    "RadialBasis",
    "Softmax",
    "SparseGroupLasso",
    "Tiles",
    "check_featurizer",
    "concat",
]
