"""Training on a GPU. These modules import Triton."""
