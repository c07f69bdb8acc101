behaviors:
  Ferry:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.002
      num_epoch: 3
    network_settings:
      hidden_units: 64
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.95
    max_steps: 60000
    summary_freq: 5000

environment_parameters:
  distance:
    curriculum:
      - name: Harbour
        value: 0.3
        completion_criteria:
          behavior: Ferry
          measure: reward
          threshold: 0.7
          min_lesson_length: 100
      - name: Open water
        value:
          sampler_type: uniform
          sampler_parameters:
            min_value: 0.5
            max_value: 1.2
