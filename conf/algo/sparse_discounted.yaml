# @package _global_
episodes: 200
algo:
  _target_: torchlmdp.algorithms.SparseDiscountedLSVI
  # Null suits the kind of features: a table, fixed ones or learned ones.
  beta: null      # Multiplies the bonus.
  ridge: null
  discount: null  # Below 1.
  growth: null  # A batch is at most this share of the data before it.
  explore: null  # The first share of the budget, in which every plan is optimistic.
  race: null  # The last share, in which the best policies so far play against each other.
