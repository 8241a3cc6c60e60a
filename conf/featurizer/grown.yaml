_target_: torchlmdp.features.GrownConjunctions
width: 256  # room for so many conjunctions
depth: 4    # the most tests in one
