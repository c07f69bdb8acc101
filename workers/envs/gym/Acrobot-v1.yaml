behaviors:
  Acrobot-v1:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 2048
      learning_rate: 0.001
      beta: 0.05  # Every step costs the same until the first swing up, so the policy must stay lively.
      num_epoch: 5
    network_settings:
      normalize: false
      hidden_units: 64
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 0.1  # Rewards are never rescaled for you, and the critic learns small returns faster.
    max_steps: 400000
    time_horizon: 128
    summary_freq: 20000

env_settings:
  num_areas: 16
