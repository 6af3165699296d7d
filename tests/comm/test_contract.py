"""What every runtime and transport must do. Small messages and large ones take different paths."""

import numpy as np
import pytest

import labkit

SIZES = [0, 1, 1000, 300_000]


def test_ranks_know_their_place(transport):
    places = labkit.spmd(
        lambda c: (c.rank, c.size, c.servers, len(c.hosts)), workers=3, servers=2, **transport
    )
    assert places == [(rank, 3, (3, 4), 3) for rank in range(3)]


def test_send_copies_and_never_waits(transport):
    def main(comm):
        got = []
        for size in [*SIZES, 5_000_000]:
            for x in np.empty(size, "float32"), comm.empty(size, "float32"):
                x[:] = comm.rank
                comm.send(x, (comm.rank + 1) % comm.size)
                x[:] = -1
                comm.recv(x, (comm.rank - 1) % comm.size)
                got.append(set(x[:: max(size // 50, 1)].tolist()))
        return got

    for rank, got in enumerate(labkit.spmd(main, workers=3, **transport)):
        assert got == [set(), set()] + [{(rank - 1) % 3}] * 8


def test_messages_keep_their_order_and_meta(transport):
    def main(comm):
        if comm.rank == 0:
            for number, size in enumerate(SIZES * 5):
                comm.send(np.full(size, number), 1, meta={"n": np.int64(number), "pair": (1, "a")})
            return None
        arrays = [np.empty(size, int) for size in SIZES * 5]
        return [(comm.recv(x, 0), bool((x == number).all())) for number, x in enumerate(arrays)]

    assert labkit.spmd(main, **transport)[1] == [({"n": n, "pair": [1, "a"]}, True) for n in range(20)]


def test_a_lent_array_is_free_once_its_handle_completes(transport):
    def main(comm):
        x, total = comm.empty(300_000, "float64"), np.zeros(300_000)
        for value in range(1, 11):
            if comm.rank == 0:
                x[:] = value
                handle = comm.isend(x, 1)
                handle.wait()
                assert handle.done
            else:
                comm.recv(total, 0, add=True)
        return set(total)

    assert labkit.spmd(main, **transport)[1] == {55}


def test_probed_messages_can_be_read_later_in_any_order(transport):
    def main(comm):
        if comm.rank:
            return comm.send(np.full(100_000 * comm.rank, comm.rank, "int16"), 0, meta=f"from {comm.rank}")
        found = []
        for message in sorted([comm.probe(), comm.probe()], key=lambda message: -message.source):
            message.read(out := np.empty(message.size, message.dtype))
            found.append((message.source, message.meta, int(out.sum())))
        return found

    assert labkit.spmd(main, workers=3, **transport)[0] == [(2, "from 2", 400_000), (1, "from 1", 100_000)]


def test_groups_renumber_ranks_and_keep_messages_apart(transport):
    def main(comm):
        if comm.rank == 1:
            return None
        first, second, x = comm.group([2, 0], "a"), comm.group([2, 0], "b"), np.zeros(1)
        if first.rank == 0:
            return first.send(x + 1, 1), second.send(x + 2, 1), comm.send(x + 3, 0)
        return [(group.recv(x, source), x[0])[1] for group, source in ((comm, 2), (second, 0), (first, 0))]

    assert labkit.spmd(main, workers=3, **transport)[0] == [3, 2, 1]


def test_a_rank_can_send_to_itself(transport):
    def main(comm):
        comm.send(np.arange(100_000), 0)
        comm.recv(out := np.empty(100_000, int), 0)
        return out[-1]

    assert labkit.spmd(main, workers=1, **transport) == [99_999]


def test_spawned_functions_run_in_order_beside_the_caller(transport):
    def main(comm):
        order, x = [], np.zeros(1)
        blocked = comm.spawn(lambda: order.append(comm.recv(x, 1 - comm.rank)))
        after = comm.spawn(lambda: order.append("second") or "result")
        comm.send(x, 1 - comm.rank, meta="first")  # would never be reached if spawn blocked
        return after.wait(), blocked.done, order

    assert labkit.spmd(main, **transport) == [("result", True, ["first", "second"])] * 2


def test_work_is_recorded_without_overlap_and_slowed_for_a_straggler(transport):
    def main(comm):
        with comm.work("forward", 0.02), comm.work("inner", 0.01):
            pass
        with comm.work("backward", 0.01):
            pass
        comm.log("answer", 42 + comm.rank)

    slow = [labkit.Straggler(rank=1, phase="forward", factor=3), labkit.Straggler(rank=1, delay=0.05)]
    run = labkit.spmd(main, stragglers=slow, **transport).run
    spans = run.spans.assign(seconds=lambda table: table.end - table.start)
    least = {(0, "forward"): 0.02, (1, "forward"): 0.06, (0, "inner"): 0.01, (1, "backward"): 0.06}
    totals = spans.groupby(["rank", "phase"]).seconds.sum()
    assert all(totals[key] >= seconds * 0.999 for key, seconds in least.items())
    for _, own in spans.groupby("rank"):
        assert (own.start.to_numpy()[1:] >= own.end.to_numpy()[:-1]).all()
    assert sorted(run.metrics.query("name == 'answer'").value) == [42, 43]


def test_all_ranks_share_one_clock(transport):
    def main(comm):
        with comm.work("nap", 0.02 * comm.rank):
            pass
        before = comm.time()
        comm.barrier()
        return before, comm.time()

    before, after = zip(*labkit.spmd(main, workers=3, **transport), strict=True)
    assert 0.04 <= max(before) <= min(after)


def test_a_message_of_the_wrong_size_names_both_sides(transport):
    def main(comm):
        comm.send(np.zeros(3, "float32"), 1) if comm.rank == 0 else comm.recv(np.zeros(4), 0)

    with pytest.raises(labkit.RunError, match="rank 0 sent 3 float32 values, but rank 1 expected 4 float64"):
        labkit.spmd(main, **transport)


@pytest.mark.parametrize("spawned", [False, True])
def test_the_first_error_arrives_with_its_rank_and_line(transport, spawned):
    def explode():
        raise KeyError("the cause")

    def main(comm):
        if comm.rank == 1:
            comm.spawn(explode) if spawned else explode()
        comm.recv(np.zeros(1), (comm.rank + 1) % comm.size)

    with pytest.raises(labkit.RunError, match="Rank 1 failed with KeyError: 'the cause'") as caught:
        labkit.spmd(main, workers=3, **transport)
    assert (caught.value.role, caught.value.rank) == ("worker", 1)
    assert 'raise KeyError("the cause")' in caught.value.traceback


def test_waiting_for_a_rank_that_has_returned_is_an_error_at_once(transport):
    def main(comm):
        if comm.rank == 0:
            comm.recv(np.zeros(1), 1)

    with pytest.raises(labkit.RunError, match=r"rank 0 waits for a message from rank 1.*rank 1 has returned"):
        labkit.spmd(main, timeout=1000, **transport)


def test_a_deadlock_says_who_waits_for_whom_and_where(transport):
    def main(comm):
        comm.recv(np.zeros(1), 1 - comm.rank)

    with pytest.raises(labkit.RunError, match="Deadlock") as caught:
        labkit.spmd(main, timeout=1, **transport)
    where = f"in main at line {main.__code__.co_firstlineno + 1} of test_contract.py: comm.recv(np.zeros(1)"
    assert f"rank 0 waits for a message from rank 1, {where}" in str(caught.value)
    assert f"rank 1 waits for a message from rank 0, {where}" in str(caught.value)


def test_a_rank_in_an_endless_loop_is_named_and_not_those_that_wait_for_it(runtime):
    def main(comm):
        while comm.rank == 1:
            pass
        comm.barrier()

    with pytest.raises(labkit.RunError, match=r"^Rank 1 .*timeout=1 "):
        labkit.spmd(main, workers=3, timeout=1, **runtime)


def test_what_ranks_print_reaches_the_caller(runtime, capsys):
    labkit.spmd(lambda comm: print("hello from", comm.rank), **runtime)
    assert sorted(capsys.readouterr().out.splitlines()) == ["hello from 0", "hello from 1"]


def test_every_collective_on_large_arrays(transport):
    def main(comm):
        sums = []
        for algorithm in ("auto", "naive", "ring", "tree", "halving_doubling", "hierarchical"):
            x = comm.empty(200_001, "int32")
            x[:] = np.arange(200_001) * (comm.rank + 1)
            comm.allreduce(x, algorithm)
            sums.append(np.array_equal(x, np.arange(200_001) * 6))
        mine = np.full(90_000, comm.rank + 1.0)
        comm.scatter(comm.gather(mine * 2, root=1), mine, root=1)
        chunk, everyone = comm.reduce_scatter(mine), comm.allgather(mine)
        comm.reduce(mine, root=2)
        comm.broadcast(mine, root=2)
        return all(sums), set(chunk), everyone[:, -1].tolist(), set(mine)

    assert labkit.spmd(main, workers=3, **transport) == [(True, {12}, [2, 4, 6], {12})] * 3
