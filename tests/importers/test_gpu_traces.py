"""Verdicts on traces that have the shapes of real GPU jobs'. All times are in ms."""

import itertools
import json

import pytest

import labkit

pytestmark = pytest.mark.untimed

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
ALLREDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"


class Trace:
    """Writes events as today's profiler does, or with `old`, as that of 2021 did."""

    def __init__(self, old=False, pid=1, **header):
        self.old, self.pid, self.header = old, pid, header
        self.events = []
        self.correlations = itertools.count(1)

    def add(self, name, start, end, category, pid, thread, **args):
        times = {"ts": start * 1000, "dur": (end - start) * 1000}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread, "args": args} | times
        )

    def operator(self, name, start, end, thread=1):
        self.add(name, start, end, "Operator" if self.old else "cpu_op", self.pid, thread)

    def label(self, name, start, end):
        self.add(name, start, end, "Operator" if self.old else "user_annotation", self.pid, 1)

    def kernel(self, launched, start, end, name="gemm", gpu=0, lost=False):
        link = {"correlation": next(self.correlations)}
        runtime = "Runtime" if self.old else "cuda_runtime"
        self.add("cudaLaunchKernel", launched, launched + 0.001, runtime, self.pid, 1, **link)
        if not lost:
            self.add(name, start, end, "Kernel" if self.old else "kernel", gpu, 7, **link)

    def step(
        self, number, start, loading=1, passes=90, busy=1.0, allreduce=0, collective=ALLREDUCE, **kernel
    ):
        """The host launches 30 kernels at an even pace, and they fill the share `busy` of that time."""
        forward = start + loading
        backward = forward + passes / 3
        update = forward + passes + allreduce
        if number is not None:
            self.label(f"ProfilerStep#{number}", start, update + 1)
        self.label(LOADER, start, forward)
        self.label("my_step", forward, update)
        self.operator("aten::conv2d", forward, backward)
        node = "AddmmBackward" if self.old else "autograd::engine::evaluate_function: AddmmBackward0"
        self.operator(node, backward, forward + passes, thread=2)
        for launched in (forward + passes / 30 * index for index in range(30)):
            self.kernel(launched + 0.001, launched + 0.001, launched + 0.001 + busy * passes / 30, **kernel)
        if allreduce:
            self.kernel(forward + passes - 1, forward + passes, update, collective)
        self.label("Optimizer.step#SGD.step", update, update + 1)
        self.kernel(update, update, update + 1)
        return update + 1

    def steps(self, numbers=range(5), start=0, **step):
        for number in numbers:
            start = self.step(number, start, **step)
        return self

    def save(self, path):
        path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": self.events} | self.header))
        return path


def of_rank(rank, world_size, **arguments):
    return Trace(distributedInfo={"rank": rank, "world_size": world_size}, pid=rank + 1, **arguments)


@pytest.fixture
def load(tmp_path):
    def load(*traces):
        for number, trace in enumerate(traces):
            trace.save(tmp_path / f"job.{number}.pt.trace.json")
        return labkit.load(tmp_path)

    return load


def ms(diagnosis, table="phases"):
    return (diagnosis.tables[table].mean() * 1e3).round(1).to_dict()


def says(diagnosis, words):
    return any(words in note for note in diagnosis.notes)


@pytest.mark.parametrize("old", [True, False])
def test_a_gpu_that_waits_for_the_loader_is_bound_by_input(load, old):
    diagnosis = load(Trace(old).steps(loading=60)).diagnose()
    assert (diagnosis.bottleneck, diagnosis.phase) == ("input", "data")
    assert ms(diagnosis) == pytest.approx({"data": 60, "forward": 30, "backward": 60, "update": 1, "idle": 0})


def test_a_gpu_that_its_host_cannot_feed_is_bound_by_the_host(load):
    diagnosis = load(Trace().steps(busy=0.2)).diagnose()
    assert (diagnosis.bottleneck, diagnosis.phase) == ("host", "idle")
    assert "The GPU works for 19 ms of a 92 ms step, and for 72 ms" in diagnosis.sentence
    assert diagnosis.speedup == pytest.approx(92 / 20, rel=0.01)


def test_a_busy_gpu_is_bound_by_computing_and_its_idleness_is_no_work(load):
    diagnosis = load(Trace().steps(busy=0.9)).diagnose()
    assert (diagnosis.bottleneck, diagnosis.phase) == ("compute", "backward")
    assert "90% of a 92 ms step" in diagnosis.sentence
    assert says(diagnosis, "waits for its host for 9 ms")
    assert not says(diagnosis, "thin")


@pytest.mark.parametrize("name", [ALLREDUCE, "void ncclKernel_AllReduce<float>()", "rccl_main_kernel(int)"])
def test_a_gpu_that_waits_for_a_peer_is_bound_by_communication(load, name):
    diagnosis = load(of_rank(0, 2).steps(allreduce=40, collective=name)).diagnose()
    assert (diagnosis.bottleneck, ms(diagnosis)["wait"]) == ("communication", 40)
    assert says(diagnosis, "may be for a slow rank among the others")


def test_a_rank_with_a_slow_host_is_the_straggler(load):
    quick = [of_rank(rank, 3).steps(passes=30, allreduce=62) for rank in (0, 2)]
    diagnosis = load(*quick, of_rank(1, 3).steps(passes=90, busy=1 / 3, allreduce=2)).diagnose()
    assert (diagnosis.bottleneck, diagnosis.rank, diagnosis.phase) == ("straggler", 1, "idle")


def test_exposed_communication_counts_the_short_gaps_between_kernels(load):
    trace = of_rank(0, 2).steps(passes=3, busy=0.5)  # 30 gaps of 50 µs, in a step of 5 ms
    for start in range(0, 25, 5):
        trace.kernel(start + 1, start + 1, start + 4, ALLREDUCE)
    assert ms(load(trace).diagnose(), "communication") == {"hidden": 1.5, "exposed": 1.5, "for_others": 0}


def test_the_turnaround_between_queued_kernels_is_not_the_hosts_fault(load):
    trace = Trace()
    trace.label("ProfilerStep#0", 0, 1)
    trace.operator("aten::mm", 0, 1)
    for index in range(100):
        trace.kernel(0, index * 0.01, index * 0.01 + 0.007)
    assert ms(load(trace).diagnose())["forward"] == 1


def test_steps_whose_kernels_were_not_recorded_are_left_out(load):
    run = load(Trace().steps(range(4)).steps([4], start=4 * 92, lost=True))
    assert (run.steps.step.tolist(), run.diagnose().bottleneck) == ([0, 1, 2, 3], "compute")
    assert says(run.diagnose(), "Left out 1 step")


def test_another_gpu_of_the_process_does_not_hide_idleness(load):
    trace = Trace().steps(busy=0.2)
    trace.kernel(2, 2, 5 * 92, gpu=1)
    diagnosis = load(trace).diagnose()
    assert diagnosis.bottleneck == "host"
    assert says(diagnosis, "drove 2 GPUs")


def test_a_gpu_job_with_no_kernels_gets_no_verdict(load):
    trace = Trace().steps()
    trace.events = [event for event in trace.events if event["cat"] != "kernel"]
    diagnosis = load(trace).diagnose()
    assert diagnosis.bottleneck is None
    assert says(diagnosis, "ProfilerActivity.CUDA")


def test_with_no_marks_or_optimizer_the_loader_starts_steps(load):
    trace = Trace().steps([None] * 4, loading=60)
    trace.events = [event for event in trace.events if not event["name"].startswith("Optimizer")]
    run = load(trace)
    assert (len(run.steps), run.diagnose().bottleneck) == (4, "input")


def test_one_step_of_one_rank_says_so_and_gets_one_row(load):
    run = load(of_rank(34, 300).steps([551]))
    assert says(run.diagnose(), "rests on a single step")
    assert len(run.diagnose().tables["processes"]) == 1
    (timeline,) = (axes for axes in run.plot().axes if axes.get_title("left") == "Timeline")
    assert [label.get_text() for label in timeline.get_yticklabels()] == ["worker 34"]
    heights = [path.vertices[:, 1] for path in timeline.collections[0].get_paths()]
    assert 0 < min(map(min, heights)) < max(map(max, heights)) < 1


@pytest.mark.parametrize("ranked", [True, False])
def test_the_cycles_of_each_process_are_one_workers(load, ranked):
    cycles = [
        (of_rank(rank, 2) if ranked else Trace(pid=rank + 1)).steps(
            range(first, first + 3), start=1000 * first
        )
        for first in (12, 2, 7)
        for rank in (0, 1)
    ]
    run = load(*cycles)
    assert run.steps.groupby("rank").step.agg(list).tolist() == [[2, 3, 4, 7, 8, 9, 12, 13, 14]] * 2
    assert run.throughput == pytest.approx(2 / 0.092)


@pytest.mark.parametrize("pid", [1, 2])
def test_a_later_profiling_is_no_second_worker(load, pid):
    run = load(Trace().steps(), Trace(pid=pid).steps(start=60_000))
    assert (run.config.workers, len(run.steps)) == (1, 5)
    assert says(run.diagnose(), "Skipped: job.1.pt.trace.json")


def test_cycles_as_the_profiler_writes_them(tmp_path):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=2)
    handler = torch.profiler.tensorboard_trace_handler(str(tmp_path))
    with torch.profiler.profile(schedule=schedule, on_trace_ready=handler) as profiler:
        for _ in range(6):
            layer(torch.ones(2)).sum().backward()
            profiler.step()
    run = labkit.load(tmp_path)
    assert (run.config.workers, run.steps.step.tolist()) == (1, [1, 2, 4, 5])


@pytest.mark.parametrize("path", [r"torch\autograd\__init__.py", r"C:\Users\me\utils.py", r"\\\pc\\a\\\x"])
def test_bare_backslashes_in_a_path_are_read(tmp_path, path):
    trace = Trace().steps()
    trace.add("PATH(5): backward", 0, 1, "python_function", 1, 1)
    file = trace.save(tmp_path / "trace.json")
    expected = labkit.load(file).spans
    file.write_text(file.read_text().replace("PATH", path))
    assert labkit.load(file).spans.equals(expected)
