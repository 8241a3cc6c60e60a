import torch

from torchlmdp.selection.groups import means_differ, pooling_predicts


def test_means_differ_only_within_their_groups():
    generator = torch.Generator().manual_seed(0)
    groups = torch.randint(50, (5000,), generator=generator)
    labels = groups // 10 + torch.randint(3, (5000,), generator=generator)
    # Each group has a mean and a spread of its own, and the first has no spread.
    outcomes = 0.1 + groups * (1 + torch.randn(5000, generator=generator).double())
    assert means_differ(outcomes, labels) and not means_differ(outcomes, labels, groups)
    assert means_differ(outcomes + 1e-3 * (labels == 1), labels, groups)
    assert not means_differ(0.1 + 0 * outcomes, labels)


def test_pooling_is_judged_by_left_out_rows():
    pairs, steps = torch.zeros(4).long(), torch.tensor([0, 0, 1, 1])
    assert pooling_predicts(pairs, torch.tensor([5, 6, 5, 6]), steps)  # 1/9 a row against −1.
    assert not pooling_predicts(pairs, torch.tensor([5, 5, 6, 6]), steps)  # 1/9 against 1.
    assert not pooling_predicts(steps, torch.tensor([5, 5, 5, 5]), steps)  # Nothing recurs.
