"""Messages, channels and shared tensors between processes. Internal."""
