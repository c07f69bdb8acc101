behaviors:
  Drawbridge:
    trainer_type: poca
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      learning_rate: 0.003
      beta: 0.01
      num_epoch: 3
    network_settings:
      hidden_units: 32
      num_layers: 1
    reward_signals:
      extrinsic:
        gamma: 0.95
    max_steps: 40000
    summary_freq: 5000
