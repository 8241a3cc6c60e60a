"""Stable-Baselines3: a bonus wrapper, a features extractor, group penalties, and replay data."""

from torchlmdp.integrations.extras import needs_extra

with needs_extra("sb3"):
    from torchlmdp.integrations.sb3_bonus import VecEllipticalBonus
    from torchlmdp.integrations.sb3_extractor import EncoderExtractor
    from torchlmdp.integrations.sb3_penalty import GroupPenaltyCallback
    from torchlmdp.integrations.sb3_replay import fill_replay_buffer

__all__ = ["EncoderExtractor", "GroupPenaltyCallback", "VecEllipticalBonus", "fill_replay_buffer"]
