"""Rollout, group and replay buffers, sequence packing and minibatch sampling."""
