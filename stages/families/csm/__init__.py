"""Sesame's CSM. It speaks through Mimi."""
