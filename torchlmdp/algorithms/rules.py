"""A policy over conjunctions, written out as a decision list for each step."""

import torch

from torchlmdp.data.dataset import Dataset
from torchlmdp.features.conjunctions import Conjunctions
from torchlmdp.policies.base import Policy

_MOST_RULES = 12
_MOST_ENTRIES = 2**24
_PURE = 0.98


@torch.no_grad()
def decision_lists(policy: Policy, conjunctions: Conjunctions, dataset: Dataset) -> list[str]:
    """The widest conjunctions on which the policy takes one action, on the stored observations."""
    lines = []
    generator = torch.Generator().manual_seed(0)
    labels = policy.spec.own_actions(torch.arange(policy.spec.num_actions)).tolist()
    for step in range(dataset.depth):
        stride = 1 + dataset.count(step) // max(256, _MOST_ENTRIES // conjunctions.width)
        seen = torch.cat([chunk[::stride].observations for chunk in dataset.batches(step)])
        chosen = torch.nn.functional.one_hot(policy(seen, step, generator, None)).float()
        truths = conjunctions(seen.to(conjunctions.device), step).float().cpu()
        rules: list[str] = []
        while len(rules) < _MOST_RULES:
            counts = (chosen.T @ truths).T  # This order is several times as quick.
            agreeing, actions = counts.max(1)
            # Ties go to the first column, which is the shortest conjunction.
            best = int((agreeing * (agreeing >= _PURE * counts.sum(1))).argmax())
            if best == 0:
                break
            rules.append(f"if {conjunctions.name(best)}: action {labels[actions[best]]}")
            chosen = chosen * (1 - truths[:, best, None])
        rules.append(f"{'else' if rules else 'always'} action {labels[chosen.sum(0).argmax()]}")
        lines.append(f"step {step}: {'; '.join(rules)}")
    return lines
