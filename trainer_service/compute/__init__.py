"""What algorithms and reward signals compute with: devices, batches, Adam and step capture."""
