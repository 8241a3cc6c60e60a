# @package _global_
episodes: 200
algo:
  _target_: torchlmdp.algorithms.DiscountedLSVI
  beta: null      # 0.3, or 1 for one-hot features.
  ridge: null     # 0.01, or 0.0001 for one-hot features.
  discount: null  # 0.99, or at least 1 - 1 / (2 * horizon) for one-hot features.
  growth: null  # A batch is at most this share of the episodes before it.
  explore: null  # The first share of the budget, in which every plan is optimistic.
  race: null  # The last share, in which the best policies so far play against each other.
