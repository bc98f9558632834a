"""A continuous-batching engine in torch. It holds nothing specific to a model. Internal."""
