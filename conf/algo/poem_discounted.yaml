# @package _global_
episodes: 100
algo:
  _target_: torchlmdp.algorithms.DiscountedPOEM
  hold: null     # Steps for which an exploring action is held: a hundredth of the horizon, up to 8.
  anchors: 4000  # The most states of the emulator.
