"""`--stay-open`: training in the Unity Editor across Plays, while the scene is edited."""
