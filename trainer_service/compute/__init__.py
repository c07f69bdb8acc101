"""What the algorithms and the reward signals share: steps on a device, minibatches and Adam."""
