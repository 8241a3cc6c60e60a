"""Action values on conjunctions, corrected for each observation that has been seen."""

from torch import Tensor

from torchlmdp.features.grown import held, truths
from torchlmdp.features.selected import Distinct
from torchlmdp.heads.base import Head
from torchlmdp.selection.conjunction_search import Conjunction


class GrownQ(Head, kind="grown_q"):
    """Rows [B, 1, c] → Q [B, A].

    Each conjunction in `tests` that holds adds its row of `weights` [k, A]. The first `known_by`
    columns identify the observation, and `seen` gives its row of `table`, which is added too.
    """

    tests: Tensor
    weights: Tensor
    table: Tensor

    def __init__(
        self, tests: Tensor, weights: Tensor, seen: Distinct, table: Tensor, known_by: int
    ) -> None:
        super().__init__()
        self.register_buffer("tests", tests)
        self.register_buffer("weights", weights)
        self.register_buffer("table", table)
        self.seen, self.known_by = seen, known_by

    def conjunctions(self) -> list[Conjunction]:
        """Those with the largest weights first."""
        return held(self.tests[self.weights.abs().amax(1).argsort(descending=True, stable=True)])

    def forward(self, rows: Tensor) -> Tensor:
        inputs = rows[:, 0].float()
        corrections = self.table[self.seen.index(inputs[:, : self.known_by])]
        return corrections + (truths(inputs, self.tests) @ self.weights.float()).double()
