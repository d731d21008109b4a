import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowforge.tools.score.parts import BATCH_VALUES, pieces_of
from rowforge.tools.train.tables import Layout


def test_long_rows_come_in_small_batches(tmp_path):
    history = pa.FixedSizeListArray.from_arrays(np.zeros(3000 * 1000, np.int8), 1000)
    pq.write_table(pa.table({"item": np.arange(3000), "history": history}), tmp_path / "in.parquet")

    def batches(*columns):
        return [len(rows) for piece in pieces_of(tmp_path / "in.parquet", columns, Layout(), False) for rows in piece]

    assert batches("item") == [3000]
    assert sum(lengths := batches("item", "history")) == 3000 and max(lengths) * 1001 <= BATCH_VALUES


def test_an_empty_line_in_a_table_of_one_column_is_counted(tmp_path):
    (tmp_path / "in.csv").write_text("item\n1\n\n2\n")
    [[rows]] = pieces_of(tmp_path / "in.csv", ["item"], Layout(), False)
    assert (len(rows), rows.blank) == (2, 1)
