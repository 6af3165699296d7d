"""A script that crashes, exits or hangs gives an error with its rank, its call and its line."""

import os
import re
import sys
import textwrap

import psutil
import pytest
from helpers import is_alive, until

import labkit

pytestmark = pytest.mark.untimed

PLAIN = "import ctypes, os, sys, time\nrank = int(os.environ['RANK'])\n"
WITH_TORCH = (
    "import os, sys, time, torch, torch.distributed as dist\n"
    "dist.init_process_group('gloo'); rank = dist.get_rank()\n"
)


def error_of(folder, body, start=PLAIN, **settings):
    """The body begins at line 3."""
    if start is WITH_TORCH:
        pytest.importorskip("torch")
    script = folder / "job.py"
    script.write_text(start + textwrap.dedent(body).lstrip("\n"))
    with pytest.raises(labkit.RunError) as caught:
        labkit.torchrun(script, **{"workers": 2} | settings).wait()
    return caught.value


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("raise ValueError('bad batch')", "failed with ValueError: bad batch"),
        ("sys.exit(3)", "exited with code 3"),
        ("sys.exit('no data')", "exited with the message 'no data'"),
        ("os._exit(4)", "exited with code 4"),
        (
            "ctypes.string_at(0)",
            "failed with OSError.*" if sys.platform == "win32" else "was killed by SIGSEGV",
        ),
    ],
)
def test_each_way_to_fail_is_named_with_its_line(line, words, tmp_path):
    error = error_of(tmp_path, f"print('began')\nif rank == 1:\n    {line}\ntime.sleep(600)")
    assert (error.role, error.rank) == ("worker", 1)
    assert re.fullmatch(rf"Rank 1 {words} at line 5 of job.py \(`{re.escape(line)}`\)\.", error.summary)
    assert 'job.py", line 5' in error.traceback
    assert "labkit" not in error.traceback.replace(str(tmp_path), "")
    assert "[rank1]: began" in error.run.output


def test_a_syntax_error_has_its_line(tmp_path):
    assert re.search(r"SyntaxError.* at line 4 of job.py", error_of(tmp_path, "x = 1\nx = = 2").summary)


def test_nothing_is_left_of_a_failed_script_and_its_children(tmp_path):
    error = error_of(
        tmp_path,
        """
        import signal, subprocess
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(os.getpid(), child.pid)
        os.environ["LEFT_BEHIND"] = "1"
        time.sleep(1 if rank else 600)
        raise KeyError
        """,
    )
    pids = [int(word) for word in error.run.output.split() if word.isdigit()]
    assert len(pids) == 4
    until(lambda: not any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in pids))
    assert labkit.spmd(lambda comm: os.environ.get("LEFT_BEHIND"), workers=2) == [None, None]


def test_a_script_ends_when_its_dask_worker_is_killed(tmp_path):
    body = """
        import psutil
        print(os.getpid())
        time.sleep(1)
        if rank == 1:
            psutil.Process().parent().kill()
        time.sleep(600)
    """
    error = error_of(tmp_path, body)
    assert error.rank == 1
    pids = [int(word) for word in error.run.output.split() if word.isdigit()]
    until(lambda: not any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in pids))


@pytest.mark.parametrize("backend", [None, "labkit"])
def test_tensors_of_different_sizes_name_both_calls(backend, tmp_path):
    """Gloo kills the process that gets more than it expects."""
    error = error_of(tmp_path, "dist.all_reduce(torch.ones(4 + 4 * rank))", WITH_TORCH, backend=backend)
    assert error.summary.startswith(
        "Rank 1 called all_reduce(8 float32 values) at line 3 of job.py "
        "(`dist.all_reduce(torch.ones(4 + 4 * rank))`), but rank 0 called all_reduce(4 float32 values)"
    )


def test_a_hang_in_different_calls_shows_the_exception_that_led_to_it(tmp_path):
    body = """
        try:
            1 / rank
            dist.all_reduce(torch.ones(100))
        finally:
            dist.barrier()
    """
    summary = error_of(tmp_path, body, WITH_TORCH).summary
    assert summary.startswith(
        "Rank 0 called barrier() at line 7 of job.py (`dist.barrier()`) while handling ZeroDivisionError"
    )
    assert "rank 1 called all_reduce(100 float32 values) at line 5" in summary


def test_a_rank_that_runs_out_of_batches_is_named_with_the_backward_pass_that_waits(tmp_path):
    body = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        for _ in range(4 - rank):
            model(torch.ones(2, 3)).sum().backward()
        dist.destroy_process_group()
    """
    error = error_of(tmp_path, body, WITH_TORCH)
    assert error.summary == (
        "Rank 1 came to its script's end while rank 0 was waiting for it in all_reduce(4 float32 values) "
        "at line 5 of job.py (`model(torch.ones(2, 3)).sum().backward()`)."
    )
    assert len(error.run.steps) == 6


def test_a_rank_that_takes_its_time_to_clean_up_is_still_the_cause(tmp_path):
    body = """
        try:
            {0: 0}[rank]
            dist.all_reduce(torch.ones(4))
        finally:
            dist.destroy_process_group()
            time.sleep(3 * rank)
    """
    assert error_of(tmp_path, body, WITH_TORCH).summary.startswith("Rank 1 failed with KeyError: 1 at line 4")


def test_ranks_that_both_receive_first_are_a_deadlock(tmp_path):
    summary = error_of(tmp_path, "dist.recv(torch.ones(2), 1 - rank)", WITH_TORCH).summary
    assert re.fullmatch(
        r"Rank 0 waits in recv\(2 float32 values, src=1\) at line 3 .* for rank 1, which waits in "
        r"recv\(2 float32 values, src=0\) at line 3 .* That is a deadlock\.",
        summary,
    )


def test_a_rank_that_keeps_another_waiting_past_the_timeout_is_named_with_its_line(tmp_path):
    error = error_of(tmp_path, "time.sleep(600 * rank)\ndist.barrier()", WITH_TORCH, timeout=6)
    assert error.summary == (
        "Rank 1 is still at line 3 of job.py (`time.sleep(600 * rank)`), and rank 0 has waited "
        "timeout=6 s for it in barrier() at line 4 of job.py (`dist.barrier()`)."
    )


def test_restarts_run_out(tmp_path):
    error = error_of(tmp_path, "print(os.environ['TORCHELASTIC_RESTART_COUNT'])\nsys.exit(rank)", restarts=2)
    assert error.summary.endswith("The run has used up its 2 restarts.")
    assert re.findall(r"rank1]: (\d)", error.run.output) == ["0", "1", "2"]
    assert len(error.run.failures) == 2
