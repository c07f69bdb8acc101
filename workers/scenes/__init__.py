"""Built-in practice scenes, each with its configuration."""
