"""Turning meshes and point clouds into the shape tokenizer's tokens."""
