import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.offline.files.disk_sort import DiskSort


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=20, max_size=90), max_size=12),
    st.integers(1, 9000),
)
def test_sort_is_stable_for_any_run_size(batches, run_bytes):
    sort, rows = DiskSort(run_bytes), []
    for keys in batches:
        names = [f"row {len(rows) + index}" for index in range(len(keys))]
        rows += zip(keys, names, strict=True)
        sort.add_batch(pa.record_batch({"key": keys, "name": names}))
    sorted_rows = [tuple(row.values()) for batch in sort.read_sorted() for row in batch.to_pylist()]
    assert sorted_rows == sorted(rows, key=lambda row: row[0])
