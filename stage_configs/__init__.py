"""The shipped graphs, one YAML file each."""
