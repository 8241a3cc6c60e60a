import pytest
import torch

from torchlmdp.selection.sequential import Episodes, Reason, relevant_inputs


@pytest.mark.parametrize("seed", range(3))
def test_an_effect_that_no_line_shows_is_found_in_few_episodes(seed):
    """Actions push input 0, and so does the cosine of input 1. That one drifts like the rest."""
    generator, (episodes, length) = torch.Generator().manual_seed(seed), (30, 40)
    actions = torch.randint(3, (episodes, length), generator=generator)
    frames = [torch.randn(episodes, 100, generator=generator) / 2]
    for action in actions.T:
        now = frames[-1]
        frames.append(0.98 * now + 0.1 * torch.randn(now.shape, generator=generator))
        frames[-1][:, 0] = now[:, 0] + 0.1 * (action - 1) + 0.05 * (4 * now[:, 1]).cos()
    inputs, unpaid = torch.stack(frames, 1).flatten(0, 1), torch.zeros(actions.numel())
    steps = torch.arange(length + 1).repeat(episodes)
    found = relevant_inputs(Episodes(inputs, inputs, steps, actions.flatten(), unpaid, unpaid > 0))
    assert found.kept[0].link == "moved" and found.kept[1] == Reason("input", 0)
    assert len(found.kept) <= 3
