"""The run as the learner sees it: trainers, curriculum, checkpoints and workers."""
