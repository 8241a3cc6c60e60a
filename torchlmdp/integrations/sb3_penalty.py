"""A group penalty on a Stable-Baselines3 network, while it trains."""

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.features.gate import Gate
from torchlmdp.features.penalties import GroupPenalty


class GroupPenaltyCallback(BaseCallback):
    """Takes a proximal step of `penalty` after each optimiser step of PPO, A2C or DQN.

    It acts on the Gates in the features extractor. Without any, it acts on the input columns of
    each network's first layer. `bound` and `window` are those of the penalty's `attach`, and the
    bound is on the layer that comes next.
    """

    def __init__(
        self, penalty: GroupPenalty, *, bound: float | None = None, window: int = 100
    ) -> None:
        super().__init__()
        require(
            isinstance(penalty, GroupPenalty),
            f"penalty must be a group penalty, such as GroupMCP(), not {penalty!r}.",
        )
        self.penalty, self._window = penalty, whole("window", window)
        self._bound = None if bound is None else number("bound", bound, above=True)
        self._handles: list[RemovableHandle] = []

    def surviving(self) -> Tensor:
        """The inputs, or the gates' groups, that are not exactly zero in every network."""
        require(hasattr(self, "model"), "Nothing has been trained. Pass this callback to learn.")
        alive = [
            target.surviving_groups()
            if isinstance(target, Gate)
            else target.weight.any(0).nonzero().squeeze(1)
            for target, _ in _targets(self.model.policy)
        ]
        return torch.cat(alive).unique()

    def _on_training_start(self) -> None:
        self._on_training_end()  # An interrupted `learn` leaves its hooks behind.
        policy = self.model.policy
        self._handles = [
            self.penalty.attach(
                policy.optimizer, target, following=layers, bound=self._bound, window=self._window
            )
            for target, layers in _targets(policy)
        ]

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self.logger.record("penalty/surviving", len(self.surviving()))

    def _on_training_end(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _targets(policy: BasePolicy) -> list[tuple[Gate | nn.Linear, nn.Module]]:
    """What to penalise, each with the layers that read it."""
    networks: list[tuple[nn.Module, list[nn.Module]]]
    if isinstance(policy, DQNPolicy):
        networks = [(policy.q_net.features_extractor, [*policy.q_net.q_net])]
    elif isinstance(policy, ActorCriticPolicy):
        networks = [
            (policy.pi_features_extractor, [*policy.mlp_extractor.policy_net, policy.action_net]),
            (policy.vf_features_extractor, [*policy.mlp_extractor.value_net, policy.value_net]),
        ]
    else:
        raise InputError(
            f"GroupPenaltyCallback knows PPO, A2C and DQN, not {type(policy).__name__}. "
            "Call penalty.attach(optimizer, layer) on the network yourself."
        )
    readers: dict[Gate | nn.Linear, list[nn.Linear]] = {}
    for extractor, stack in networks:
        layers = [layer for layer in stack if isinstance(layer, nn.Linear)]
        gates = [module for module in extractor.modules() if isinstance(module, Gate)]
        for gate in gates:  # A gate that two networks share is still shrunk only once.
            readers.setdefault(gate, []).append(layers[0])
        if not gates:
            readers[layers[0]] = layers[1:2]
    return [(target, nn.ModuleList(following)) for target, following in readers.items()]
