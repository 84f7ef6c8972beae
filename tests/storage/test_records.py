from megamorph.storage.records import Record, delete_record, read_records, refresh_record_index, write_record


def test_read_records_ignores_stale_index_entries_and_truncated_files(store):
    for key in "abc":
        write_record(store, "stage", key, Record("first"))
    refresh_record_index(store, "stage")
    write_record(store, "stage", "a", Record("second"))
    delete_record(store, "stage", "b")
    store.write_object("records/stage/d", b'{"inp')
    assert read_records(store, "stage") == {"a": Record("second"), "c": Record("first")}
