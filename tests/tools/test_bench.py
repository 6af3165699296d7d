import pytest

import labkit
from labkit.cli import main
from labkit.tools.bench import BUS_FACTORS


@pytest.mark.parametrize("collective", BUS_FACTORS)
def test_every_collective_is_timed_and_right(collective):
    table = labkit.bench(collective, sizes=[12, 1_200_000], workers=3)
    assert table["size"].tolist() == [12, 1_200_000]
    assert table.wrong.tolist() == [0, 0]
    assert (table.time > 0).all()


def test_wrong_sums_are_counted():
    def forgets(comm, x):
        pass

    assert labkit.bench(sizes=[400], algorithms=[forgets]).wrong.tolist() == [8 * 2 * 99]


def test_the_rings_bus_bandwidth_is_that_of_the_link():
    cluster = labkit.VirtualCluster(bandwidth="1 GB/s", link_efficiency=1, gpu="cpu")
    table = labkit.bench(sizes=[1 << 28], algorithms=["ring", "naive"], workers=8, cluster=cluster)
    assert table.busbw.tolist() == pytest.approx([1e9, 1e9 / 8], rel=0.02)


def test_the_command_prints_a_row_a_size_and_draws_them(tmp_path, capsys):
    plot = tmp_path / "bench.png"
    assert main(["bench", "-b", "1K", "-e", "16KiB", "--algorithm", "auto,tree", "--plot", str(plot)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if not line.startswith("#")]
    assert [row[:2] for row in rows] == [
        [size, how] for how in ("auto", "tree") for size in ("1024", "4096", "16384")
    ]
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags",
    ["alreduce", "--workers 1", "-b 2", "-f 1", "--algorithm rng", "reduce --algorithm ring", "--plot x.doc"],
)
def test_bad_flags(flags):
    assert main(["bench", *flags.split()]) == 2
