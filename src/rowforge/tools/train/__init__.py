"""Training a reference ranker on a table.

`tables`, `rows` and `encoding` turn a file into a model's inputs and know nothing of training, so scoring can use them.
"""
