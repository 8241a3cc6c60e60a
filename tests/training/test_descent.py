import pytest
import torch
from gymnasium import spaces

from torchlmdp.features import Learned
from torchlmdp.training.descent import Descent


def test_annealed_rates_fall_evenly_across_calls():
    layer = torch.nn.Linear(1, 1, bias=False)
    descent = Descent([Learned(layer, spaces.Box(-1, 1, (1,)), learning_rate=0.1)], decay=0)
    descent.anneal(4)
    moves = []
    for updates in 1, 2, 1:  # Under a constant gradient, Adam's step is its learning rate.
        before = layer.weight.item()
        descent.run(layer.weight.sum, updates)
        moves.append(before - layer.weight.item())
    assert moves == pytest.approx([0.1, 0.075 + 0.05, 0.025], abs=1e-6)
