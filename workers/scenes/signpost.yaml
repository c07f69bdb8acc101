behaviors:
  Signpost:
    trainer_type: ppo
    hyperparameters:
      batch_size: 512
      buffer_size: 4096
      learning_rate: 0.003
      beta: 0.005
      num_epoch: 3
    network_settings:
      hidden_units: 32
      num_layers: 1
      memory:
        sequence_length: 32
        memory_size: 64
    max_steps: 120000
    time_horizon: 64
    summary_freq: 10000
