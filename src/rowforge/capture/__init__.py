"""From a live module to graphs."""
