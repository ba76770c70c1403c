"""The example's reader, on files as people save them."""

import csv
import gzip

import pytest

from corpus import START, Corpus, DataError, read_documents

LINES = '{"text": "één\\r\\ntwo"}\n\n  \n{"id": 2, "text": "three\u2028four"}'
DOCUMENTS = ["één\ntwo", "three\u2028four"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_change_nothing(tmp_path, encoding, newline):
    (tmp_path / "a.JSONL").write_bytes(LINES.replace("\n", newline).encode(encoding))
    (tmp_path / "b.txt").write_bytes("één\n\ntwo".replace("\n", newline).encode(encoding))
    assert read_documents(tmp_path / "a.JSONL") == DOCUMENTS
    assert read_documents(tmp_path) == [*DOCUMENTS, "één\n\ntwo"]


def test_arrays_strings_and_other_fields(tmp_path):
    (tmp_path / "a.json").write_text('[\n {"body": "a"},\n "b"\n]\n\ufeff{"body": "c"}', encoding="utf-8")
    assert read_documents(tmp_path / "a.json", "body") == ["a", "b", "c"]


def test_a_folder_skips_hidden_files_and_names_binary_ones(tmp_path, capsys):
    (tmp_path / ".git").mkdir()
    for name, content in {".git/HEAD": b"ref", "image.png": b"\x89PNG\0", "a.md": b"a", "empty.txt": b""}.items():
        (tmp_path / name).write_bytes(content)
    assert read_documents(tmp_path) == ["a"]
    assert "image.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', r"line 1.*\['content'\].*--text-field"),
        ("a.jsonl", b'{"text": null}', "line 1: no string"),
        ("a.txt", b"a\ncaf\xe9", "line 2.*save the file as UTF-8"),
        ("a.gz", b"\x1f\x8b\x08\0", "cannot unpack"),
        ("a.zst", b"\x28\xb5\x2f\xfd\0", "not text"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "Parquet.*git lfs pull"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.csv", b"id;body\n1;a", r"name one of \['id', 'body'\]"),
        ("a.csv", b"text\na, b", "line 2: more cells"),
        ("part-00000", b'{"body": "a"}', r"name one of \['body'\]"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "'messages' holds chat messages; render"),
        ("a.jsonl", b'{"text": [1, 2]}', "'text' holds token ids; decode"),
        ("a.txt", b" \n", "no text"),
        ("missing.txt", None, "cannot read"),
    ],
)
def test_bad_files_are_named_with_the_cure(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_documents(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.00", "a.json-00001-of-00002.gz", "part-00000", "a.txt"])
def test_json_lines_under_other_names(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(LINES.encode()) if name.endswith(".gz") else LINES.encode())
    assert read_documents(tmp_path) == DOCUMENTS


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tables_as_spreadsheets_write_them(tmp_path, separator, quoting):
    for texts in (["a, b; c", '"Hi," she said'], ["two\nlines", "a\ttab", '"']):
        for name in ("a.csv", "a.tsv")[: 1 + (separator == "\t")]:
            with (tmp_path / name).open("w", newline="") as file:
                csv.writer(file, delimiter=separator, quoting=quoting).writerows([("id", "text"), *enumerate(texts)])
            assert read_documents(tmp_path / name) == texts


@pytest.mark.parametrize("content", ["sep=;\nid;text\n1;a, b", 'ID,TEXT \n1,"a, b"', 'id, text\n1, "a, b"'])
def test_headers_as_people_type_them(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert read_documents(tmp_path / "a.csv") == ["a, b"]


@pytest.mark.parametrize("row", ["{}", "1\t{}", "{}\t1"])
@pytest.mark.parametrize("texts", [['"Open', "on", 'shut"'], ['"Hi," she said', "a"], ['"Quoted"', "a"], ['"', "a"]])
def test_a_plain_tsv_has_a_record_for_each_row(tmp_path, row, texts):
    (tmp_path / "a.tsv").write_text("".join(f"{row.format(text)}\n" for text in ["text", *texts]))
    assert read_documents(tmp_path / "a.tsv") == texts


def test_a_data_sets_folder(tmp_path, capsys):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    folder, elsewhere = tmp_path / "set", tmp_path / "elsewhere"
    folder.mkdir(), elsewhere.mkdir()
    for name in ("README.md", "LICENSE", "dataset_infos.json", "set.py"):
        (folder / name).write_text('"about"')
    parquet.write_table(arrow.table({"id": [1, 2], "text": DOCUMENTS}), elsewhere / "train-00000-of-00001.parquet")
    (folder / "data").symlink_to(elsewhere)
    (elsewhere / "circle").symlink_to(folder)
    (folder / "more.csv").write_text('id,text\n1,"a, b\nc"\n\n')
    assert read_documents(folder) == [*DOCUMENTS, "a, b\nc"]
    assert "4 files that describe the data" in capsys.readouterr().err
    assert read_documents(folder, keep_readme=True)[0] == '"about"'
    with pytest.raises(DataError, match=r"row 1.*name one of \['text'\]"):
        read_documents(folder, "body")
    (folder / "train.arrow").write_bytes(bytes(100))
    with pytest.raises(DataError, match=r"most of .*train\.arrow"):
        read_documents(folder)


def test_a_short_corpus_loops_and_marks_its_documents():
    tokens, boundaries = Corpus(["ab"], seed=0).sequence(1, seq_len=7)
    assert tokens.tolist() == [[97, 98, START, 97, 98, START, 97]] and boundaries == [0, 2, 5, 7]
