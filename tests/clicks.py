"""A small table of clicks, with every kind of column."""

import csv
import io

import numpy as np

from rowforge.tools.train.options import Job, Recipe, Task

TASK = Task("clicked", ("user", "item", "genres"), ("price",), user=("user",))
FLAGS = ["--label", "clicked", "--sparse", "user,item,genres", "--dense", "price", "--user", "user"]


def click_rows(count=600, seed=0):
    """Comedies, cheap things and things without a price get clicked."""
    generator = np.random.default_rng(seed)
    rows = [["user", "item", "genres", "price", "clicked"]]
    for _ in range(count):
        genres = [genre for genre in ("Action", "Comedy", "Drama") if generator.random() < 0.4]
        price = None if generator.random() < 0.1 else round(generator.lognormal(3), 2)
        logit = 4 * ("Comedy" in genres) - 2 + (3 if price is None else 6 - 2 * np.log(price))
        item = str(generator.choice(["Café, noir", 'the "best"', "plain", ""]))
        rows.append([f"{generator.integers(9):03}", item, "|".join(genres), price, int(generator.logistic() < logit)])
    return rows


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def click_job(folder, rows=None, model="dlrm", task=TASK, **recipe):
    table = folder / "clicks.csv"
    table.write_text(as_text(rows or click_rows()), encoding="utf-8")
    return Job(model, table, folder / "ranker.rowforge", task, Recipe(**recipe))
