"""PPO, MA-POCA, SAC and behavioural cloning, behind the `Optimizer` interface."""
