"""Tells a regression from noise, in saved results of `bench`. It needs no PyTorch."""
