"""The two small models that tell when someone speaks, and when they have finished. Neither needs torch."""
