"""Unity builds and the Unity Editor."""
