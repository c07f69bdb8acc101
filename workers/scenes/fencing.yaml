behaviors:
  Fencer:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      learning_rate: 0.001
      num_epoch: 3
    network_settings:
      hidden_units: 32
      num_layers: 1
    self_play:
      save_steps: 4000
      team_change: 10000
      swap_steps: 500
      window: 10
      play_against_latest_model_ratio: 0.2
    max_steps: 40000
    summary_freq: 5000
