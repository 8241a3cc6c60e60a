"""The columns that are worth a search, so that its cost follows the states that were visited."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.observed import indicators_of
from torchlmdp.features.selected import Selected


class Candidates:
    """The columns to search: of a one-hot featurizer, the `known` ones and the states in `seen`.

    Of any other featurizer, they are all its columns. `featurizer` gives only these, and `columns`
    are their places among those of `whole`.
    """

    def __init__(self, whole: Featurizer, seen: Iterable[Tensor], *known: Tensor) -> None:
        encoder, device = indicators_of(whole), whole.device
        if encoder is None:
            self.featurizer, self.columns = whole, torch.arange(whole.width, device=device)
            return
        lit = [encoder.index(each.to(device)) for each in seen]
        self.columns = torch.cat([*lit, *known]).unique()
        narrow = Selected(encoder, self.columns.tolist())
        self.featurizer = Crossed(narrow, whole.num_actions).to(whole._like)

    def places(self, columns: Tensor) -> Tensor:
        """Where known columns of the whole featurizer are among the candidates."""
        return torch.searchsorted(self.columns, columns)
