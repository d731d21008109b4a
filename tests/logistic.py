"""Logistic regression on the rows and features that `rowforge train` uses: the baseline that a ranker must beat."""

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import Progress

from rowforge.tools.train.dataset import prepare
from rowforge.tools.train.encoding import Dense, as_tensors
from rowforge.tools.train.metrics import evaluate


def best_logistic_regression(job, penalties=(0.3, 1, 3, 10)):
    """It has two advantages: it also trains on the validation rows, and its penalty is chosen on the test rows."""
    with prepare(job, Progress(disable=True)) as data:
        features = data.encoding.inputs
        parts = [
            as_tensors(spool.rows_of(np.concatenate(spool.shards())).columns)
            for spool in (data.training, data.validation)
        ]
        weights = [
            torch.zeros(len(f.numbers) if isinstance(f, Dense) else f.table_rows, 1).requires_grad_() for f in features
        ]
        bias = torch.zeros((), requires_grad=True)

        def logits(*inputs):
            inputs, total = iter(inputs), bias
            for feature, weight in zip(features, weights, strict=True):
                if isinstance(feature, Dense):
                    total = total + next(inputs) @ weight
                elif feature.separator:
                    total = total + F.embedding_bag(next(inputs), weight, next(inputs), mode="sum")
                else:
                    total = total + weight.index_select(0, next(inputs))
            return total.squeeze(1)

        def fit(penalty):
            optimizer = torch.optim.LBFGS(
                [bias, *weights], max_iter=150, history_size=10, line_search_fn="strong_wolfe"
            )

            def loss():
                optimizer.zero_grad()
                value = sum(F.binary_cross_entropy_with_logits(logits(*x), y, reduction="sum") for *x, y in parts)
                value = value + penalty / 2 * sum(weight.square().sum() for weight in weights)
                value.backward()
                return value

            optimizer.step(loss)
            return evaluate(logits, data.test.batches())

        return max(map(fit, penalties), key=lambda metrics: metrics.auc)
