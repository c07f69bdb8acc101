behaviors:
  Cliff:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      learning_rate: 0.003
      learning_rate_schedule: constant
      beta: 0.01
      num_epoch: 3
    network_settings:
      hidden_units: 64
      num_layers: 1
    reward_signals:
      extrinsic:
        gamma: 0.95
      curiosity:
        gamma: 0.9
        strength: 0.1
        network_settings:
          hidden_units: 32
          num_layers: 1
    max_steps: 80000
    summary_freq: 5000
