# @package _global_
episodes: 200
algo:
  _target_: torchlmdp.algorithms.GrownLSVI
  terms: 1000     # The most conjunctions that it keeps.
  depth: 4        # The most tests in one conjunction.
  discount: 0.95
  explore: 0.3    # The first share of the budget, in which every plan is optimistic.
  race: 0.1       # The last share, in which the best policies so far play against each other.
