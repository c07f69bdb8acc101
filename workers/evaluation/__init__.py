"""Playing with no learner: scoring exported models, and surveying a scene."""
