"""Self-play on games in which a model's weaknesses can be measured."""
