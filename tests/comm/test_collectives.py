import itertools
import math

import numpy as np
import pytest
from helpers import simulate
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.comm import collectives
from labkit.comm.allreduce import ALGORITHMS
from labkit.comm.channel import Channel, context_of

pytestmark = pytest.mark.untimed

RANKS = range(1, 10)
DTYPES = ["float16", "float32", "float64", "complex64", "int8", "uint16", "int32", "int64", ">f4"]
LAYOUTS = {
    "plain": lambda x: x.copy(),
    "fortran": np.asfortranarray,
    "strided": lambda x: np.stack([x, x], axis=-1, dtype=x.dtype)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
}


@st.composite
def inputs(draw):
    shape = draw(st.lists(st.integers(0, 7), max_size=3))
    seed, dtype, layout = (
        draw(st.integers(0, 999)),
        draw(st.sampled_from(DTYPES)),
        draw(st.sampled_from([*LAYOUTS])),
    )
    values = np.random.default_rng(seed).integers(0, 14, (9, *shape)).astype(dtype)
    return values, layout if shape else "plain", draw(st.integers(1, 4)), draw(st.integers(0, 8))


@pytest.mark.parametrize("n", RANKS)
@given(case=inputs())
def test_every_collective_matches_plain_numpy(n, case):
    values, layout, per_host, root = case
    values, root = values[:n], root % n

    def main(comm):
        def mine():
            return LAYOUTS[layout](values[comm.rank, ...].copy())

        found = {}
        for algorithm in ["auto", *ALGORITHMS]:
            found[algorithm] = mine()
            comm.allreduce(found[algorithm], algorithm)
        for name in ("broadcast", "reduce"):
            found[name] = mine()
            getattr(comm, name)(found[name], root)
        found["scatter"], kept = mine(), mine()
        comm.scatter(values[::-1] if comm.rank == root else None, found["scatter"], root)
        found |= {"gather": comm.gather(kept, root), "allgather": comm.allgather(kept)}
        return found | {"reduce_scatter": comm.reduce_scatter(kept), "kept": kept}

    total = values.sum(axis=0)
    for rank, found in enumerate(simulate(main, labkit.VirtualCluster(gpus_per_host=per_host), workers=n)):
        expected = dict.fromkeys(["auto", *ALGORITHMS], total) | {
            "broadcast": values[root],
            "reduce": total if rank == root else values[rank],
            "scatter": values[n - 1 - rank],
            "gather": values if rank == root else None,
            "allgather": values,
            "reduce_scatter": np.array_split(total.ravel(), n)[rank],
            "kept": values[rank],
        }
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_rank_gets_the_same_bits_whoever_is_late(algorithm):
    def sums(late):
        def main(comm):
            x = np.random.default_rng(comm.rank).standard_normal(101, "float32")
            with comm.work("nap", float(comm.rank == late)):
                pass
            comm.allreduce(x, algorithm)
            return x.tobytes()

        return simulate(main, labkit.VirtualCluster(gpus_per_host=3), workers=7)

    assert len({*sums(0), *sums(3), *sums(6)}) == 1


LENGTH = 5040  # divides evenly among any number of ranks up to 10


def counted(function, n, per_host=1):
    """Each rank's messages, as (receiver, the share of the array that was sent)."""

    def main(comm):
        endpoint, sent = context_of(comm).endpoint, []
        post = endpoint.post
        endpoint.post = lambda x, to, *rest: (sent.append((to, x.size / LENGTH)), post(x, to, *rest))[1]
        function(Channel(context_of(comm)), np.ones(LENGTH))
        return sent

    return simulate(main, labkit.VirtualCluster(gpus_per_host=per_host), workers=n)


def costs(sent):
    return [(len(messages), pytest.approx(sum(share for _, share in messages))) for messages in sent]


@pytest.mark.parametrize("n", RANKS)
def test_costs_are_those_of_the_docstrings(n):
    log, split = math.ceil(math.log2(n)), collectives.split
    assert costs(counted(ALGORITHMS["ring"], n)) == [(2 * (n - 1), 2 * (n - 1) / n)] * n
    assert costs(counted(ALGORITHMS["naive"], n)) == [(n - 1, n - 1)] + [(1, 1)] * (n - 1)
    for half in collectives.ring_reduce_scatter, collectives.ring_allgather:
        assert costs(counted(lambda c, x, half=half: half(c, split(x, n)), n)) == [(n - 1, (n - 1) / n)] * n
    assert costs(counted(lambda c, x: collectives.dissemination_barrier(c), n)) == [(log, 0)] * n
    assert costs(counted(collectives.tree_reduce, n)) == [(0, 0)] + [(1, 1)] * (n - 1)
    gather = counted(lambda c, x: collectives.gather(c, split(x, n)[c.rank], split(x, n)), n)
    assert costs(gather) == [(0, 0)] + [(1, 1 / n)] * (n - 1)
    scatter = counted(lambda c, x: collectives.scatter(c, split(x, n), split(x, n)[c.rank]), n)
    assert costs(scatter) == [(n - 1, (n - 1) / n)] + [(0, 0)] * (n - 1)

    broadcast = counted(collectives.tree_broadcast, n)
    assert sorted(itertools.chain(*broadcast)) == [(rank, 1) for rank in range(1, n)]
    assert len(broadcast[0]) == log
    tree = counted(ALGORITHMS["tree"], n)
    assert [share for _, share in itertools.chain(*tree)] == [1] * 2 * (n - 1)
    assert len(tree[0]) == log

    core = 2 ** int(math.log2(n))
    messages, share = 2 * int(math.log2(core)), 2 * (core - 1) / core
    expected = [(messages + 1, share + 1)] * (n - core) + [(messages, share)] * (2 * core - n)
    assert costs(counted(ALGORITHMS["halving_doubling"], n)) == expected + [(1, 1)] * (n - core)


@pytest.mark.parametrize("n", RANKS)
def test_hierarchical_puts_only_the_leaders_on_the_network(n):
    sent, hosts = counted(ALGORITHMS["hierarchical"], n, per_host=3), math.ceil(n / 3)
    across = [[m for m in messages if m[0] // 3 != rank // 3] for rank, messages in enumerate(sent)]
    leader = (2 * (hosts - 1), 2 * (hosts - 1) / hosts)
    assert costs(across) == [(0, 0) if rank % 3 else leader for rank in range(n)]
    assert sum(map(len, sent)) - sum(map(len, across)) == 2 * (n - hosts)


CALLS = {
    "allreduce(6 float64 values, algorithm=auto)": lambda comm: comm.allreduce(np.ones(6)),
    "allreduce(7 float64 values, algorithm=auto)": lambda comm: comm.allreduce(np.ones(7)),
    "allreduce(6 int64 values, algorithm=auto)": lambda comm: comm.allreduce(np.ones(6, "int64")),
    "allreduce(6 float64 values, algorithm=tree)": lambda comm: comm.allreduce(np.ones(6), "tree"),
    "broadcast(6 float64 values, root=0)": lambda comm: comm.broadcast(np.ones(6)),
    "broadcast(6 float64 values, root=1)": lambda comm: comm.broadcast(np.ones(6), 1),
    "reduce(6 float64 values, root=0)": lambda comm: comm.reduce(np.ones(6)),
    "gather(6 float64 values, root=0)": lambda comm: comm.gather(np.ones(6)),
    "allgather(6 float64 values)": lambda comm: comm.allgather(np.ones(6)),
    "reduce_scatter(6 float64 values)": lambda comm: comm.reduce_scatter(np.ones(6)),
    "barrier()": lambda comm: comm.barrier(),
}


@pytest.mark.parametrize(("n", "odd_one"), [(2, 0), (3, 1), (6, 5)])
def test_ranks_that_disagree_get_an_error_that_names_both_calls(n, odd_one):
    for usual, odd in itertools.permutations(CALLS, 2):
        calls = [CALLS[odd if rank == odd_one else usual] for rank in range(n)]
        with pytest.raises(labkit.RunError) as caught:
            simulate(lambda comm, calls=calls: calls[comm.rank](comm), workers=n)
        assert f"rank {odd_one} called {odd}" in caught.value.summary
        assert f"called {usual}" in caught.value.summary


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda comm: comm.allreduce([1.0]), "Expected an array, not list"),
        (lambda comm: comm.allreduce(np.array(["a"])), "Only arrays of numbers"),
        (lambda comm: comm.allreduce(np.ones(1), "rign"), "Did you mean 'ring'"),
        (lambda comm: comm.send(np.ones(1), -1), "There is no rank -1"),
        (lambda comm: comm.send(np.ones(1), 0, meta=object()), "meta holds numbers"),
        (lambda comm: comm.broadcast(np.ones(1), 2), "root=2 is no rank"),
        (lambda comm: comm.group([1]), "Rank 0 is not in the group"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(labkit.RunError, match=message):
        simulate(call)
