"""Returns, exact values and the linearity check: the only reader of ground truth."""

from torchlmdp.evaluation.exact import optimal_return
from torchlmdp.evaluation.linearity import LinearityReport, check_linearity
from torchlmdp.evaluation.returns import mean_return
from torchlmdp.logs.estimate import estimate_value
from torchlmdp.logs.ope.doubly_robust import ValueEstimate

__all__ = [
    "LinearityReport",
    "ValueEstimate",
    "check_linearity",
    "estimate_value",
    "mean_return",
    "optimal_return",
]
