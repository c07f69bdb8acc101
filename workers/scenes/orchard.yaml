behaviors:
  Orchard:
    trainer_type: ppo
    hyperparameters:
      batch_size: 64
      buffer_size: 512
      learning_rate: 0.001
      num_epoch: 3
    network_settings:
      hidden_units: 64
      num_layers: 1
      vis_encode_type: simple
    max_steps: 10000
    summary_freq: 1000
