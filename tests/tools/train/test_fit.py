from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from clicks import TASK, click_job, click_rows
from logistic import best_logistic_regression
from rich.progress import Progress

from rowforge.core.errors import BadInput
from rowforge.models.tabular import RANKERS
from rowforge.tools.train import fit, spool, tables
from rowforge.tools.train.checkpoint import Checkpoint
from rowforge.tools.train.dataset import prepare
from rowforge.tools.train.fit import Trainer
from rowforge.tools.train.metrics import evaluate
from rowforge.tools.train.options import Task
from rowforge.tools.train.run import untrained

QUIET = Progress(disable=True)


def fitted(job):
    """The trainer after its run, and the best model's metrics on the test and validation rows."""
    with prepare(job, QUIET) as data:
        trainer, checkpoint = Trainer(untrained(job, data), data, job.recipe), Checkpoint(job)
        if state := checkpoint.read():
            trainer.resume(*state)
        model = trainer.fit(checkpoint, QUIET)
        checkpoint.discard()
        return trainer, evaluate(model, data.test.batches()), evaluate(model, data.validation.batches())


def assert_same_weights(one, other):
    torch.testing.assert_close(one.best.state_dict(), other.best.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model", RANKERS)
def test_the_defaults_suit_a_small_table_and_keep_the_best_epoch(tmp_path, model):
    job = click_job(tmp_path, click_rows(1000), model)
    trainer, test, validation = fitted(job)
    assert test.auc > 0.88 and test.auc > best_logistic_regression(job, [1]).auc - 0.03
    assert trainer.at.epoch < job.recipe.epochs and validation.log_loss == trainer.at.best_loss


@pytest.mark.parametrize("model", RANKERS)
def test_the_defaults_learn_an_interaction_that_no_linear_model_can(tmp_path, model):
    users, items = np.random.default_rng(0).integers(12, size=(2, 3000))
    rows = [("user", "item", "liked"), *zip(users, items, (users + items) % 2, strict=True)]
    job = click_job(tmp_path, rows, model, Task("liked", ("user", "item"), user=("user",)), epochs=4)
    assert fitted(job)[1].auc > 0.95


@pytest.mark.parametrize("user", [(), ("price",), TASK.columns[1:]])
def test_wukong_takes_any_columns_as_the_users(tmp_path, user):
    assert fitted(click_job(tmp_path, None, "wukong", replace(TASK, user=user), epochs=3))[1].auc > 0.8


@pytest.mark.parametrize("steps", [7, 20])  # Within the first epoch, and in the second.
def test_an_interrupted_run_resumes_to_the_very_same_weights(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(spool, "BLOCK_ROWS", 32)
    monkeypatch.setattr(spool, "SHARD_BLOCKS", 3)
    monkeypatch.setattr(fit, "SHARDS_PER_CHECKPOINT", 2)
    job, step, taken = click_job(tmp_path, epochs=3), Trainer.step, []
    whole = fitted(job)[0]

    def interruptible(trainer, *batch):
        taken.append(trainer.at.steps)
        if len(taken) == steps + 1:
            raise KeyboardInterrupt
        step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", interruptible)
    with pytest.raises(KeyboardInterrupt):
        fitted(job)
    assert_same_weights(fitted(job)[0], whole)
    assert 0 < taken[steps + 1] <= steps


def test_a_step_changes_only_the_table_rows_that_its_batch_touched(tmp_path):
    job = click_job(tmp_path)
    with prepare(job, QUIET) as data:
        trainer = Trainer(untrained(job, data), data, job.recipe)
        for inputs, labels in list(data.training.batches(3))[:3]:
            before = trainer.tables[0].weight.clone()
            trainer.step(inputs, labels, len(labels))
            users = inputs[[field.kind for field in trainer.model.fields].index("id")]
            assert (trainer.tables[0].weight != before).any(1).nonzero().flatten().tolist() == users.unique().tolist()


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    job = click_job(tmp_path)
    Checkpoint(job).write({"weight": torch.ones(1)}, {})
    assert Checkpoint(replace(job, recipe=replace(job.recipe, epochs=99))).read()
    with pytest.raises(BadInput, match=r"another table or options.*--restart"):
        Checkpoint(replace(job, model="dcn")).read()
    with pytest.raises(BadInput, match="another table or options"):
        Checkpoint(click_job(tmp_path, click_rows(seed=1))).read()
    Checkpoint(job).path.write_bytes(b"cut off")
    with pytest.raises(BadInput, match=r"damaged.*--restart"):
        Checkpoint(job).read()


def test_the_weights_dont_depend_on_the_files_format_or_its_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_ROWS", 50)
    monkeypatch.setattr(tables, "BATCH_ROWS", 37)
    job, (names, *rows) = click_job(tmp_path, epochs=1), click_rows()
    pa.parquet.write_table(pa.table(list(zip(*rows, strict=True)), names), tmp_path / "clicks.parquet")
    assert_same_weights(fitted(job)[0], fitted(replace(job, table=tmp_path / "clicks.parquet"))[0])


def test_an_epoch_has_every_row_once_and_holds_only_a_shard_in_memory(tmp_path):
    count, generator = 2_000_000, np.random.default_rng(0)
    with closing(spool.Spool(tmp_path)) as rows:
        before = pa.total_allocated_bytes()
        for part in np.array_split(np.arange(count), 70):
            rows.add([pa.array(part)], part >= count // 2, np.ones(len(part), bool))
        rows.finish()
        seen = np.zeros(count, np.int64)
        for shard in rows.shards(generator):
            for (ids,), labels in rows.read(shard, 4096, generator):
                np.add.at(seen, ids.numpy(), 1)
                assert 0.35 < labels.mean() < 0.65  # Though the table is sorted by its label.
                assert pa.total_allocated_bytes() - before < 12 * count / 3
    assert (seen == 1).all() and not list(tmp_path.iterdir())


def test_auc_and_log_loss_are_their_definitions():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(500, generator=generator).round(decimals=1)
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    metrics = evaluate(lambda x: x, [((x,), y) for x, y in zip(logits.split(77), labels.split(77), strict=True)])
    wins = (logits[labels == 1, None] - logits[labels == 0]).sign().mean() / 2 + 0.5
    loss = -torch.where(labels == 1, logits, -logits).sigmoid().log().mean()
    assert (metrics.auc, metrics.log_loss) == pytest.approx((wins.item(), loss.item()))
