_target_: torchlmdp.features.CNN
width: null          # Features: 12, or 64 under lsvi_discounted.
shared: true         # One network for all steps, or one for each.
penalty: null        # group_lasso, sparse_group_lasso or mcp.
strength: null       # The penalty's; chosen on held-out transitions.
gate_inputs: true    # What the penalty may close: true, false, or a group id for each entry.
gate_outputs: false
updates: 400         # The most Adam steps at each setting that a fit tries.
learning_rate: 0.005
weight_decay: 0.3     # Of the first layer.
seed: ${seed}
