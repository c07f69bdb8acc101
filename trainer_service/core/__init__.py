"""Plain data that the learner and the workers share."""
