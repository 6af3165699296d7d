import functools
import hashlib
import http.server
import io
import struct
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, distance
from PIL import Image

import labkit
from labkit.data import downloads, lazy
from labkit.data.idx import read_idx
from labkit.data.sources import load_dataset

pytestmark = pytest.mark.untimed

FASHION = Path("/usr/share/datasets/fashion-mnist")
RNG = np.random.default_rng(0)


def contents(source, **options):
    data = load_dataset(source, 0, **options)
    return np.asarray(data.train.x).tolist(), [data.classes[label] for label in data.train.y]


CLEAN = "width,mass,kind\n1.5,1200,né\n-2.25,30,b\n3,4,né\n"
TABLE = [[1.5, 1200], [-2.25, 30], [3, 4]], ["né", "b", "né"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200")).encode("cp1252"),
        ("Birds, 2020\n,,\n" + CLEAN.replace("\n", "\n\n")).encode(),
        CLEAN.partition("\n")[2].encode(),
        CLEAN.replace("1200", '"1,200"').replace("\n", ",\n").encode(),
        ",kind,width,mass\n0,né,1.5,1200\n1, b, \N{MINUS SIGN}2.25, 3e1\n2,né,3,4".encode(),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    (file := tmp_path / "BIRDS.CSV").write_bytes(content)
    assert contents(file) == contents(file, label="kind") == TABLE


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("label", ["né", "€", "ß", "µm", "œuf"])
@pytest.mark.parametrize("end", ["", "\n\x1a"])
def test_a_short_table_is_never_garbled(tmp_path, encoding, label, end):
    """Guessers of encodings get these wrong, and take a file that starts with ID3 for music."""
    (file := tmp_path / "t.csv").write_bytes(f"ID3,y\n1,a\n2,{label}{end}".encode(encoding))
    assert contents(file) == ([[1], [2]], ["a", label])


@pytest.mark.parametrize("text", ["2,25|a\n1,5|b, c\n", "Birds\n2,25;a;\n1,5;b, c\n2,25;a\n3,5;a\n"])
def test_a_decimal_comma_is_not_taken_for_the_separator(tmp_path, text):
    (file := tmp_path / "t.csv").write_text(text)
    x, y = contents(file)
    assert (x[:2], y[:2]) == ([[2.25], [1.5]], ["a", "b, c"])


def test_label_picks_a_column_and_classes_may_start_at_one(tmp_path):
    (file := tmp_path / "t.tsv").write_text("a\tb\tc\n1\t5\t7\n2\t6\t8\n")
    assert contents(file, label="A") == contents(file, label=0) == ([[5, 7], [6, 8]], [1, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,5,7\n2,6,8\n", "not clear which column"),
        ("a,b,y\n1,2,u\n3,4o,v\n", "line 3, column b: '4o' is not a number"),
        ("a,b,y\n1,2,u\n3,4,v\n5,6", "line 4: it has 2 values"),
        ("a,b,y\n1,2,u\n3,4,\n", "line 3: column y has no label"),
        ("a;y\n1,234;u\n2;v\n", "could have a decimal comma or a thousands separator"),
        ("a;y\n1,5;u\n2.5;v\n", "has a decimal comma, but '2.5'"),
        ("a,y\n1,Yes\n2,yes\n", "differ only in case"),
        ("a,y\n1,yes\n2,yes.\n", "differ only in case or form"),
        ("", "is empty"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, text, message):
    (file := tmp_path / "t.csv").write_text(text)
    with pytest.raises(labkit.DataError, match=message):
        load_dataset(file)


def test_npz(tmp_path):
    x, y, file = RNG.random((9, 4), "float32"), np.arange(9) % 2, tmp_path / "a.npz"
    for arrays in (
        {"X": x, "y": y},
        {"arr_0": x, "arr_1": y},
        {"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]},
    ):
        np.savez_compressed(file, **arrays)
        assert contents(file) == (x.tolist(), y.tolist())
    assert len(load_dataset(file).validation) == 2
    np.savez(file, x=x, y=y.astype(object))
    with pytest.raises(labkit.DataError, match="pickled"):
        load_dataset(file)
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**14,)}
    )
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", header.getvalue()), archive.writestr("y.npy", header.getvalue())
    with pytest.raises(labkit.DataError, match="more than half this machine's memory"):
        load_dataset(file)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(labkit.DataError, match="cannot be read"):
        load_dataset(file)


@pytest.fixture
def cifar(tmp_path):
    records = np.c_[np.arange(6) % 3, RNG.integers(0, 256, (6, 3072))].astype("uint8")
    (folder := tmp_path / "batches").mkdir()
    for name, rows in (
        ("data_batch_1", records[:2]),
        ("data_batch_2", records[2:4]),
        ("test_batch", records[4:]),
    ):
        (folder / f"{name}.bin").write_bytes(rows.tobytes())
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, "batches")
    return records[:4, 1:].reshape(4, 3, 32, 32).tolist(), [0, 1, 2, 0]


def test_cifar(tmp_path, cifar):
    assert contents(tmp_path / "batches") == contents(tmp_path / "cifar.tar.gz") == cifar
    (tmp_path / "batches" / "test_batch.bin").write_bytes(bytes(4000))
    with pytest.raises(labkit.DataError, match=r"test_batch\.bin has 4000 bytes"):
        load_dataset(tmp_path / "batches")


def test_a_download_is_checked_kept_and_explained(tmp_path, cifar, monkeypatch):
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("LABKIT_DATA", str(home := tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(checksum):
        where = downloads.Published(
            f"http://127.0.0.1:{server.server_port}/", {"cifar.tar.gz": checksum}, "nowhere"
        )
        monkeypatch.setitem(downloads.PUBLISHED, "cifar10", where)

    with server:
        publish("0" * 32)
        with pytest.raises(labkit.DataError, match=r"checksum is wrong.*Put cifar\.tar\.gz in .*cifar10"):
            load_dataset("cifar10")
        assert list((home / "cifar10").iterdir()) == []
        (tmp_path / "cifar.tar.gz").rename(tmp_path / "away")
        with pytest.raises(labkit.DataError, match=r"cifar\.tar\.gz could not be fetched \(404"):
            load_dataset("cifar10")
        (tmp_path / "away").rename(tmp_path / "cifar.tar.gz")
        publish(hashlib.md5((tmp_path / "cifar.tar.gz").read_bytes()).hexdigest())
        assert contents("cifar10") == cifar
        server.shutdown()
    [kept] = (home / "cifar10").iterdir()
    assert (kept.name, kept.stat().st_mode) == ("cifar.tar.gz", (tmp_path / "cifar.tar.gz").stat().st_mode)
    assert contents("cifar10") == cifar


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_recordio_decodes_to_the_pixels_and_labels_of_the_idx_files():
    images, labels = (
        read_idx(FASHION / f"t10k-{kind}-ubyte.gz")[:200] for kind in ("images-idx3", "labels-idx1")
    )
    assert contents(DATA / "fashion-200.rec") == (images[:, None].tolist(), labels.tolist())
    assert downloads.locate("fashion-mnist").is_dir()


def test_recordio_in_parts_and_cut_short(tmp_path):
    magic, image = struct.pack("<I", 0xCED7230A), Image.new("L", (2, 2), 7)
    image.save(png := io.BytesIO(), "png")

    def part(flag, payload):
        return magic + struct.pack("<I", flag << 29 | len(payload)) + payload + bytes(-len(payload) % 4)

    whole = part(0, struct.pack("<IfQQf", 1, 0, 0, 0, 5) + png.getvalue())
    cut_at_magic = part(1, struct.pack("<If", 0, 3)) + part(3, bytes(12) + png.getvalue())  # its id starts so
    (file := tmp_path / "a.rec").write_bytes(whole + cut_at_magic)
    assert contents(file) == ([[[[7, 7], [7, 7]]]] * 2, [5, 3])
    file.write_bytes(whole + whole[:-9])
    with pytest.raises(labkit.DataError, match=f"at byte {len(whole)}: the record claims"):
        load_dataset(file)


@pytest.fixture
def pictures(tmp_path):
    for number in range(12):
        (folder := tmp_path / "pictures" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), 20 * number).save(folder / f"{number:02}.png")
    return tmp_path / "pictures"


def test_an_untidy_folder_of_images_equals_a_tidy_one(pictures):
    tidy = contents(pictures)
    assert (np.shape(tidy[0]), tidy[1]) == ((12, 1, 4, 6), ["cat"] * 6 + ["dog"] * 6)
    Image.new("RGBA", (6, 4), (40, 40, 40, 255)).save(pictures / "cat" / "02.png")
    Image.new("L", (30, 20), 80).convert("P").save(pictures / "cat" / "04.png")
    Image.new("I;16", (6, 4), 120 * 257).save(pictures / "cat" / "06.png")
    (pictures / "dog" / "01.png").rename(pictures / "dog" / "01.PNG")
    (pictures / "__MACOSX").mkdir(), (pictures / "empty").mkdir()
    for stray in "README.txt", "cat/Thumbs.db", "cat/._00.png":
        (pictures / stray).write_text("not an image")
    assert contents(pictures) == tidy
    (pictures / "dog" / "03.png").write_bytes((pictures / "dog" / "03.png").read_bytes()[:40])
    with pytest.raises(labkit.DataError, match=r"03\.png cannot be read as an image"):
        load_dataset(pictures)


def test_a_set_too_large_to_hold_is_read_by_index_with_the_same_result(runtime, pictures, monkeypatch):
    Image.new("L", (6, 4), 255).save(pictures / "dog" / "11.png")  # so that both are scaled by 255
    settings = {"dataset": pictures, "validation": pictures, "batch_size": 2, "steps": 8, **runtime}
    held = labkit.train(**settings)
    monkeypatch.setattr(lazy, "HELD", 0)
    assert isinstance(load_dataset(pictures).train.x, lazy.LazyArray)
    assert distance(labkit.train(**settings), held) == 0


def test_data_reaches_each_dask_worker_once(monkeypatch):
    from labkit.runtime.dask.rpc import Rpc

    calls, call = [], Rpc.on_worker
    monkeypatch.setattr(
        Rpc, "on_worker", lambda self, name, f, *a: calls.append(f.__name__) or call(self, name, f, *a)
    )
    x = RNG.random((100, 3))
    for _ in range(3):
        labkit.train(dataset=(x.copy(), x[:, 0] > 0.5), steps=1)
    assert calls.count("labkit_keep_data") == 2


def test_a_validation_table_is_matched_by_column_name(tmp_path):
    for name, text in {
        "a": "p,q,y\n1,2,u\n3,4,v\n",
        "b": "Q,y,p\n2,u,1\n4,v,3\n",
        "c": "p,r,y\n1,2,u\n3,4,v\n",
    }.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert load_dataset(tmp_path / "a.csv", tmp_path / "b.csv").validation.x.tolist() == [[1, 2], [3, 4]]
    with pytest.raises(labkit.DataError, match="has the columns"):
        load_dataset(tmp_path / "a.csv", tmp_path / "c.csv")


def test_a_byte_that_windows_text_lacks_does_not_change_how_the_other_labels_are_read(tmp_path):
    for name, labels in {"train": ["žena", "muž", "chuť"], "held-out": ["žena", "muž"]}.items():
        rows = [f"{number},{label}" for number, label in enumerate(labels * 3)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,label", *rows]), "cp1250")
    data = load_dataset(tmp_path / "train.csv", tmp_path / "held-out.csv")
    assert sorted(data.classes) == ["chu\ufffd", "muž", "žena"]
