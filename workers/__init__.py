"""Rollout workers, and the simulations that they step. Not a public interface: import `corral`."""
