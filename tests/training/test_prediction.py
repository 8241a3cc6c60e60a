import torch

from torchlmdp.heads import RidgeQ
from torchlmdp.training.prediction import explained, predicted


def test_the_score_has_the_gradient_that_passes_through_the_ridge_fit():
    generator = torch.Generator().manual_seed(0)
    codes, targets = (
        torch.randn(40, width, generator=generator).double().requires_grad_() for width in (4, 2)
    )
    head, actions = RidgeQ(5, blocks=3), torch.arange(40) % 3
    through = (predicted(head, codes, actions, targets) * targets).sum() / 40
    torch.testing.assert_close(
        torch.autograd.grad(explained(head, codes, actions, targets), [codes, targets]),
        torch.autograd.grad(through, [codes, targets]),
    )
