behaviors:
  Ball:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 4096
      learning_rate: 0.001
      beta: 0.001
      lambd: 0.95
      num_epoch: 3
    network_settings:
      normalize: true
      hidden_units: 64
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.98
    max_steps: 300000
    time_horizon: 128
    summary_freq: 20000
