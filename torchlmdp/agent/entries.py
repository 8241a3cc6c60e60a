"""A bandit's actions that have entries, as those of a Box do: their features, and their draws."""

from typing import NamedTuple

import numpy as np
import torch

from torchlmdp.agent.exploration import ThompsonShares, drawn, seeded
from torchlmdp.agent.posterior import Posterior
from torchlmdp.envs.actions import ActionTerms

_POINTS = 1024  # Random actions, on which the contrasts are orthogonal.


class Entries(NamedTuple):
    """The reward is linear in each product of a feature with one of K functions of the action.

    `contrasts` [A, K] give those as values of the `terms`. They are 1, lines, products of two
    lines, parabolas and ever finer waves, so that a smooth reward needs only a few weights.
    """

    terms: ActionTerms
    contrasts: np.ndarray

    @staticmethod
    def of(terms: ActionTerms) -> "Entries":
        middles, generator = terms.middles()[0].T, torch.Generator().manual_seed(0)
        cells = torch.randint(len(middles), (_POINTS, len(terms.sizes)), generator=generator)
        points = middles.gather(0, cells)
        fractions, spans = terms.fractions(points).numpy().T, terms.spans.numpy()
        moving = fractions[spans > 0]
        functions = [np.ones(_POINTS), *moving]
        if terms.count > len(terms.values):  # Pairs of entries have terms too.
            functions += [x * y for place, x in enumerate(moving) for y in moving[:place]]
        functions += [*fractions[spans > 1] ** 2]
        sizes = [1.0] * len(functions)
        for waves in range(3, spans.max() + 1):
            functions += [*np.cos(np.pi * waves * fractions[spans >= waves])]
            sizes += [(2 / waves) ** 2 if terms.smooth else 1] * (len(functions) - len(sizes))
        values = np.linalg.qr(np.transpose(functions))[0] * sizes
        return Entries(terms, np.linalg.lstsq(terms.shares(points), values / values[0, 0])[0])

    def rows(self, features: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[n, w] and actions [n, J] → [n, Kw]."""
        functions = self._functions(torch.from_numpy(positions)).astype(np.float32)
        return (functions[:, :, None] * features[:, None]).reshape(len(features), -1)

    def _functions(self, positions: torch.Tensor) -> np.ndarray:
        return self.terms.shares(positions).numpy() @ self.contrasts

    def drawn(
        self,
        fit: Posterior,
        shares: ThompsonShares,
        features: np.ndarray,
        legal: np.ndarray | None,
        uniforms: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """An action [B, J] for each row of `features`, and its density.

        Each entry draws one of its levels or cells on its own, as if the others were at their best.
        Only distant cells show a slope, or let the log judge another policy. So inverse-gap weights
        join the `shares`, at a cost of about one standard error a decision.
        """
        terms, (count, width), (middles, padding) = self.terms, features.shape, self.terms.middles()
        weights = features @ fit.weights.reshape(-1, width).T
        whitened = (features @ fit.whitener.reshape(-1, width).T).astype(float)
        whitened = whitened.reshape(count, -1, weights.shape[1])
        scores, allowed = torch.from_numpy(weights @ self.contrasts.T), ~padding.repeat(count, 1)
        if legal is not None:
            scores = scores.masked_fill(~torch.from_numpy(legal), -torch.inf)
            allowed = terms.by_entry(scores).isfinite().flatten(0, 1)
        moving = torch.eye(len(middles), dtype=torch.bool)[:, None]
        tried = middles[..., None].where(moving, terms.best(scores)[:, None, None])
        functions = self._functions(tried.flatten(0, 2)).reshape(count, middles.numel(), -1)
        values = (functions @ weights[..., None]).reshape(allowed.shape)
        leverages = np.vecdot(functions @ (whitened.mT @ whitened), functions).reshape(values.shape)
        odds = shares(values, leverages, allowed.numpy())
        if terms.smooth:
            gaps = values.max(1, keepdims=True) - values
            errors = shares.noise * leverages.max(1, keepdims=True) ** 0.5
            spread = allowed.numpy() / (1 + gaps / errors) / (~padding).sum().item()
            odds += spread * odds.sum(1, keepdims=True)
        generator = seeded(uniforms)
        cells, chances = drawn(odds, torch.rand(len(odds), generator=generator).numpy())
        positions, volumes = terms.within(torch.from_numpy(cells).view(count, -1), generator)
        return positions.numpy(), chances.reshape(count, -1).prod(1) / volumes.numpy()
