"""CoNLL-U files and named data sets."""

import functools
import gzip
import hashlib
import http.server
import os
import threading
import unicodedata
from collections import Counter, defaultdict

import pooch
import pytest

from seqjax.data import DATASETS, dataset_files, read_conllu, replacing, write_conllu
from seqjax.data.datasets import Dataset, File

SAMPLE = """\
# text = don't # _
1-2\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
1\tdo\tdo\tAUX\tVBP\tMood=Imp\t0\troot\t0:root\t_
2\tn't\tnot\tPART\tRB\t_\t1\tadvmod\t_\t_
2.1\tgo\tgo\tVERB\t_\t_\t_\t_\t1:conj\t_
3\t#\t#\tSYM\t_\t_\t1\tdep\t_\t_
4\t_\t_\t_\t_\t_\t1\tdep\t_\tSpaceAfter=No

1\t서울 역\t_\tPROPN\t_\t_\t0\troot\t_\ta\u2028b

"""
EXPECTED = [(("do", "n't", "#", "_"), ("AUX", "PART", "SYM", None)), (("서울 역",), ("PROPN",))]

AS_SAVED = {
    "clean.conllu": SAMPLE.encode(),
    "windows.conllu": SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "no-final-line-end.conllu": SAMPLE.rstrip().encode(),
    "blank-rows.conllu": ("\n" + SAMPLE.replace("\n\n", "\n\t\t\n \n\n")).encode(),
    "trailing-tab.conllu": SAMPLE.replace("_\n", "_\t\n").encode(),
    "decomposed.conllu": unicodedata.normalize("NFD", SAMPLE).encode(),
    "lower-case-tags.conllu": SAMPLE.replace("AUX", "aux").encode(),
    "joined.conllu": b"".join(f"{block}\n\n".encode("utf-8-sig") for block in SAMPLE.split("\n\n")),
    "plus.conllu": ("# global.columns = ID FORM LEMMA UPOS XPOS FEATS\n" + SAMPLE).encode(),
    "UPPER.CONLLU.GZ": gzip.compress(SAMPLE.encode(), mtime=0),
}
MALFORMED = {
    "empty.conllu": (b"", "at least one word"),
    "spaces.conllu": (SAMPLE.replace("\t", " ").encode(), "line 2: .*10 columns"),
    "truncated.conllu": (SAMPLE.encode()[:95], "line 4: .*10 columns"),
    "no-blank-line.conllu": (SAMPLE.replace("\n\n", "\n").encode(), "line 8: expected the ID 5, got '1'"),
    "no-form.conllu": (SAMPLE.replace("1\tdo", "1\t").encode(), "line 3: .*FORM"),
    "plus.conllu": (("# global.columns = ID FORM UPOS\n" + SAMPLE).encode(), "line 1: the columns must"),
    "cp949.conllu": (SAMPLE.encode("cp949", "ignore"), "line 9: text must be UTF-8"),
    "truncated.gz": (gzip.compress(SAMPLE.encode(), mtime=0)[:-20], "complete gzip stream"),
    "plain.gz": (SAMPLE.encode(), "complete gzip stream"),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(AS_SAVED[name])
    assert [(s.words, s.tags) for s in read_conllu(tmp_path / name)] == EXPECTED


@pytest.mark.parametrize("form", [" ", "   ", "\xa0", "\u3000", "\u2028"])
def test_white_space_may_be_a_word(tmp_path, form):
    text = SAMPLE.replace("1\tdo\tdo\tAUX", f"1\t{form}\t{form}\tSPACE")
    (tmp_path / "in").write_bytes(text.encode())
    sentences = read_conllu(tmp_path / "in")
    assert (sentences[0].words, sentences[0].tags[0]) == ((form, "n't", "#", "_"), "SPACE")
    write_conllu(tmp_path / "out", sentences)
    assert (tmp_path / "out").read_bytes() == text.encode()


def test_fine_tags_are_read(tmp_path):
    (tmp_path / "sample").write_bytes(SAMPLE.encode())
    assert read_conllu(tmp_path / "sample")[0].fine_tags == ("VBP", "RB", None, None)


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_file_is_named_with_place_and_cause(tmp_path, name):
    content, message = MALFORMED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_conllu(tmp_path / name)


def test_writing_changes_nothing_but_the_tags(tmp_path):
    text = unicodedata.normalize("NFD", "# newdoc\n\n" + SAMPLE)
    (tmp_path / "in").write_bytes(text.encode())
    write_conllu(
        tmp_path / "out.gz", [s.with_tags(["X"] * len(s.words)) for s in read_conllu(tmp_path / "in")]
    )
    for tag in ("AUX", "PART", "SYM", "PROPN"):
        text = text.replace(tag, "X")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()).decode() == text.replace(
        "4\t_\t_\t_", "4\t_\t_\tX"
    )


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "file") as file:
        file.write(b"new")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_of_two_writers_at_once_the_last_wins_whole(tmp_path):
    with replacing(tmp_path / "file") as first:
        first.write(b"first")
        with replacing(tmp_path / "file") as second:
            second.write(b"second, and longer")
        assert (tmp_path / "file").read_bytes() == b"second, and longer"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_replaced_file_keeps_its_mode_and_the_link_to_it(tmp_path, mode):
    (tmp_path / "file").touch()
    (tmp_path / "file").chmod(mode)
    (tmp_path / "link").symlink_to("file")
    with replacing(tmp_path / "link") as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode  # private while it is written, too
        file.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "file").read_bytes(), (tmp_path / "file").stat().st_mode & 0o777) == (b"new", mode)


def test_a_new_file_has_the_usual_mode_and_any_legal_name(tmp_path):
    (tmp_path / "usual").touch()
    with replacing(path := tmp_path / ("x" * 255)):
        pass
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(tmp_path / "pipe") as file:
            file.write(b"new")
        assert reader.read() == b"new"
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.skipif(not os.environ.get("SEQJAX_DATA_DIR"), reason="needs the treebanks in SEQJAX_DATA_DIR")
@pytest.mark.parametrize(
    ("name", "words", "baseline"), [("ud-english-ewt", 25_094, 86.20), ("ud-korean-gsd", 11_677, 80.30)]
)
def test_real_treebanks(tmp_path, name, words, baseline):
    files = dataset_files(name)
    splits = {split: read_conllu(path) for split, path in files.items()}
    for split, sentences in splits.items():
        write_conllu(tmp_path / split, sentences)
        assert pooch.file_hash(tmp_path / split) == DATASETS[name].files[split].checksum

    train, test = (
        [p for s in splits[k] for p in zip(s.words, s.tags, strict=True)] for k in ("train", "test")
    )
    counts = defaultdict(Counter)
    for word, tag in train:
        counts[word][tag] += 1
    commonest = {word: tags.most_common(1)[0][0] for word, tags in counts.items()}
    assert len(test) == words
    assert round(100 * sum(commonest.get(word, "NOUN") == tag for word, tag in test) / words, 2) == baseline


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The one file of the data set "toy", served on loopback."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        file = File(
            "toy.txt", f"http://127.0.0.1:{server.server_port}/toy.txt", hashlib.sha256(b"toy").hexdigest()
        )
        monkeypatch.setitem(DATASETS, "toy", Dataset("toy", {"train": file}, "nobody"))
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("SEQJAX_DATA_DIR", raising=False)
        (tmp_path / "toy.txt").write_text("toy")
        yield tmp_path / "toy.txt"
        server.shutdown()


def test_a_download_is_cached(published):
    assert dataset_files("toy")["train"].read_text() == "toy"
    published.unlink()
    assert dataset_files("toy")["train"].read_text() == "toy"


def test_a_failed_download_says_which_file_to_put_where(published):
    published.write_text("changed")
    with pytest.raises(OSError, match="wrong checksum"):
        dataset_files("toy")
    published.unlink()
    with pytest.raises(OSError, match=r"http://127.*toy.txt.*DIR/toy/toy.txt and set SEQJAX_DATA_DIR"):
        dataset_files("toy")


def test_the_data_folder_replaces_the_network(published, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQJAX_DATA_DIR", str(tmp_path / "data"))
    with pytest.raises(FileNotFoundError, match=r"toy.txt \(or .gz\). Save http://127"):
        dataset_files("toy")
    with replacing(tmp_path / "data/toy/toy.txt.gz"):
        pass
    assert dataset_files("toy") == {"train": tmp_path / "data/toy/toy.txt.gz"}


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"ud-english-ewt, ud-korean-gsd, .* got 'ewt'"):
        dataset_files("ewt")
