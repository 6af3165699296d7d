import gzip
import json
import shutil

import numpy as np
import pytest
from helpers import ROOT

from labkit import DataError
from labkit.analysis import summary
from labkit.importers import files, read_outside

pytestmark = pytest.mark.untimed

DDP, MXNET = ROOT / "notebooks/samples/torch-ddp", ROOT / "tests/data/mxnet-dist-sync"


def unpacked(path):
    return gzip.decompress(path.read_bytes()).decode()


def ddp_trace(rank):
    return json.loads(unpacked(DDP / f"rank{rank}.pt.trace.json.gz"))


def save(path, trace):
    path.write_text(json.dumps(trace))
    return path


def ms_a_step(record, rank):
    spans, steps = record.frame("spans"), record.frame("steps")
    spans = spans[(spans["rank"] == rank) & (spans["lane"] == "main")]
    return ((spans.end - spans.start).groupby(spans.phase).sum() * 1e3 / sum(steps["rank"] == rank)).to_dict()


def says(record, words):
    return any(words in limit for limit in record.info.limits)


@pytest.fixture(scope="module")
def ddp():
    return read_outside(DDP)


def test_ddp_has_three_ranks_of_ten_steps(ddp):
    info, steps = ddp.info, ddp.frame("steps")
    assert (info.name, info.source, info.status) == ("torch-ddp", "PyTorch profiler", "finished")
    assert info.hosts == {"worker": ["host"] * 3, "server": []}
    assert [info.settings[name] for name in ("workers", "kvstore", "batch_size")] == [3, "allreduce", 32]
    assert steps.groupby("rank").step.agg(list).tolist() == [list(range(4, 14))] * 3
    assert steps.start.min() == 0
    assert (steps.end - steps.start).mean() == pytest.approx(0.064, abs=0.001)
    assert summary.throughput(ddp) == pytest.approx(3 * 32 / 0.064, rel=0.05)


def test_rank_2_loads_data_while_the_others_wait(ddp):
    *others, slow = (ms_a_step(ddp, rank) for rank in range(3))
    for other in others:
        assert slow["data"] - other["data"] == pytest.approx(40, abs=1)
        assert other["wait"] - slow["wait"] > 35
    assert set(slow) == {"data", "forward", "backward", "copy", "update", "wait"}


def test_buckets_add_up_to_the_models_gradients(ddp):
    comm = ddp.frame("spans").query("lane == 'comm'")
    assert comm.groupby(["phase", "key", "bytes"]).size().to_dict() == {
        ("allreduce", "bucket 0", 529_930 * 4): 30,
        ("allreduce", "bucket 1", 803_840 * 4): 30,
    }


@pytest.mark.parametrize("folder", [DDP, MXNET], ids=lambda folder: folder.name)
def test_main_spans_fill_their_steps_without_overlap(folder):
    record = read_outside(folder)
    main = record.frame("spans").query("lane == 'main'")
    for step in record.frame("steps").itertuples():
        spans = main[(main["rank"] == step.rank) & (main.step == step.step)]
        edges = [step.start, *spans[["start", "end"]].to_numpy().ravel(), step.end]
        assert np.diff(edges).min() >= 0
        assert (spans.end - spans.start).sum() > 0.9 * (step.end - step.start)


def test_mxnet_has_48_pushpulls_a_rank_and_the_logs_epochs():
    record = read_outside(MXNET)
    comm = record.frame("spans").query("lane == 'comm'")
    assert (record.info.source, record.info.settings["batch_size"]) == ("MXNet profiler", 64)
    assert comm.groupby(["rank", "phase"]).size().to_dict() == {(0, "pushpull"): 48, (1, "pushpull"): 48}
    assert comm.groupby(["rank", "step"]).size().tolist() == [6] * 16
    assert summary.accuracy(record) == 0.8575
    assert ms_a_step(record, 0) == pytest.approx(
        {"forward": 0.37, "backward": 0.4, "wait": 4.29, "copy": 0.06, "data": 0.03}, abs=0.01
    )


def event(name, start, end, category="cpu_op", thread=1, **args):
    times = {"ts": start * 1000, "dur": (end - start) * 1000}  # the arguments are in ms
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "args": args} | times


def test_gluons_single_operators_make_steps(tmp_path):
    step = [("Convolution", 0, 2), ("sum", 2, 3), ("_backward_sum", 3, 4), ("_backward_Convolution", 4, 7)]
    step += [("sum", 7, 8), ("KVStoreDistDefaultPush", 7, 9), ("KVStoreDistDefaultStoragePull", 9, 12)]
    step += [("sgd_mom_update", 12, 13)]
    events = [event(name, t + start, t + end, "operator") for t in (0, 20) for name, start, end in step]
    record = read_outside(save(tmp_path / "worker-0.json", events))
    assert ms_a_step(record, 0) == pytest.approx(
        {"forward": 3, "backward": 4, "wait": 5, "update": 1, "data": 3.5}
    )
    assert record.frame("spans").query("lane == 'comm'").phase.tolist() == ["push", "pull"] * 2


def gpu_step(number, t):
    """Synthetic. The host is done after 10 ms, and the GPU after 40."""
    note = "user_annotation"
    events = [
        event(f"ProfilerStep#{number}", t, t + 10, note),
        event(f"ProfilerStep#{number}", t + 4, t + 40, "gpu_user_annotation", 7),
        event("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", t, t + 3, note),
        event("aten::to", t + 3, t + 4),
        event("DistributedDataParallel.forward", t + 4, t + 6, note),
        event("autograd::engine::evaluate_function: AddmmBackward0", t + 6, t + 8, thread=2),
        event("nccl:all_reduce", t + 7, t + 7.5, note, 2),
        event("Optimizer.step#SGD.step", t + 8, t + 10, note),
    ]
    size = {"In msg nelems": 1000, "dtype": "BFloat16"}
    for offset, (name, category, launch, start, end, args) in enumerate(
        [
            ("Memcpy HtoD (Pageable -> Device)", "gpu_memcpy", 3.5, 4, 5, {}),
            ("gemm", "kernel", 4.5, 5, 13, {}),
            ("gemm", "kernel", 6.5, 13, 27, {}),
            ("ncclDevKernel_Generic", "kernel", 7.2, 20, 38, size),
            ("multi_tensor_apply", "kernel", 9, 38, 40, {}),
        ]
    ):
        link = {"correlation": number * 10 + offset}
        events.append(event("cudaLaunchKernel", t + launch, t + launch + 0.1, "cuda_runtime", **link))
        events.append(event(name, t + start, t + end, category, 7, **link, **args))
    return events


def test_a_gpu_trace_is_timed_by_its_kernels(tmp_path):
    record = read_outside(save(tmp_path / "gpu.json", {"traceEvents": gpu_step(0, 0) + gpu_step(1, 40)}))
    assert ms_a_step(record, 0) == pytest.approx(
        {"data": 3, "idle": 1, "copy": 1, "forward": 8, "backward": 14, "wait": 11, "update": 2}
    )
    assert record.frame("steps").end.tolist() == pytest.approx([0.04, 0.08])
    comm = record.frame("spans").query("lane == 'comm'")
    assert comm[["step", "phase", "bytes"]].to_numpy().tolist() == [[n, "allreduce", 2000] for n in (0, 1)]
    assert comm.start.tolist() == pytest.approx([0.02, 0.06])


def test_loading_that_hides_behind_kernels_costs_nothing(tmp_path):
    ahead = gpu_step(1, 40)
    for host_event in ahead:
        host_event["ts"] -= 30_000 * (host_event["tid"] != 7)
    record = read_outside(save(tmp_path / "gpu.json", {"traceEvents": gpu_step(0, 0) + ahead}))
    second = record.frame("spans").query("step == 1 and lane == 'main'")
    assert second.phase.tolist() == ["idle", "copy", "forward", "backward", "wait", "update"]


def test_a_gpu_job_without_kernels_is_flagged(tmp_path):
    events = [event for event in gpu_step(0, 0) if event["tid"] != 7]
    assert says(read_outside(save(tmp_path / "gpu.json", events)), "ProfilerActivity.CUDA")


def test_a_wait_is_taken_out_of_the_forward_pass(tmp_path):
    events = [
        event("ProfilerStep#1", 0, 10, "user_annotation"),
        event("DistributedDataParallel.forward", 1, 10, "user_annotation"),
        event("gloo:broadcast", 2, 7, "user_annotation", 2),
        event("aten::linear", 7, 10),
    ]
    record = read_outside(save(tmp_path / "trace.json", events))
    assert ms_a_step(record, 0) == pytest.approx({"data": 1, "forward": 4, "wait": 5})
    assert record.frame("steps").samples.tolist() == [1]
    assert says(record, "taken as 1")


def test_without_a_data_loader_all_before_the_forward_pass_is_data(tmp_path):
    events = [
        event("ProfilerStep#1", 0, 10, "user_annotation"),
        event("Optimizer.zero_grad#SGD.zero_grad", 0, 1, "user_annotation"),
        event("aten::randn", 2, 3),
        event("DistributedDataParallel.forward", 8, 10, "user_annotation"),
    ]
    record = read_outside(save(tmp_path / "trace.json", events))
    assert ms_a_step(record, 0) == pytest.approx({"update": 1, "data": 7, "forward": 2})


def test_without_step_marks_the_optimizer_ends_steps(tmp_path, ddp):
    trace = ddp_trace(2)
    trace["traceEvents"] = [e for e in trace["traceEvents"] if not e["name"].startswith("ProfilerStep")]
    record = read_outside(save(tmp_path / "trace.json", trace))
    assert record.frame("steps").step.tolist() == list(range(10))
    assert ms_a_step(record, 2) == pytest.approx(ms_a_step(ddp, 2), abs=0.1)


def test_missing_ranks_and_skipped_files_are_named(tmp_path):
    for rank, name in (0, "a.gz"), (2, "b.gz"), (2, "c.gz"):
        shutil.copy(DDP / f"rank{rank}.pt.trace.json.gz", tmp_path / name)
    (tmp_path / "model.pt").write_bytes(bytes(range(256)))
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    record = read_outside(tmp_path)
    assert record.info.hosts["worker"] == ["host", "", "host"]
    assert set(record.frame("steps")["rank"]) == set(record.frame("spans")["rank"]) == {0, 2}
    assert [w for w in ("Rank 1 is missing", "c.gz", "model.pt", "config.json") if not says(record, w)] == []


def test_a_log_shows_that_a_profile_is_missing(tmp_path):
    for name in "rank0_profile.json.gz", "train.log":
        shutil.copy(MXNET / name, tmp_path)
    assert says(read_outside(tmp_path), "Rank 1 is missing")


@pytest.mark.parametrize(("names", "slow"), [(["rank1", "rank0"], 0), (["trace9", "trace10"], 1)])
def test_without_distributed_info_names_give_the_ranks(tmp_path, names, slow):
    for name, rank in zip(names, (0, 2), strict=True):
        save(tmp_path / f"{name}.json", ddp_trace(rank) | {"distributedInfo": None})
    assert ms_a_step(read_outside(tmp_path), slow)["data"] > 40


@pytest.mark.parametrize(("host", "skew_ms"), [("other", 30), ("host", 3_600_000)])
def test_a_skewed_clock_is_set_right(tmp_path, ddp, host, skew_ms):
    trace = ddp_trace(2)
    trace["baseTimeNanoseconds"] += skew_ms * 10**6
    save(tmp_path / "2.json", trace | {"host_name": host})
    save(tmp_path / "0.json", ddp_trace(0))
    starts = [record.frame("steps").query("rank != 1").start for record in (read_outside(tmp_path), ddp)]
    assert starts[0].tolist() == pytest.approx(starts[1].tolist(), abs=0.003)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_encodings_change_nothing(tmp_path, encoding):
    sample = MXNET / "rank0_profile.json.gz"
    (copy := tmp_path / "rank0.json").write_text(unpacked(sample), encoding, newline="\r\n")
    assert read_outside(copy).frame("spans").equals(read_outside(sample).frame("spans"))


@pytest.mark.parametrize("packed", [True, False])
def test_a_cut_off_trace_keeps_its_whole_steps_and_their_waits(tmp_path, ddp, packed):
    data = (DDP / "rank0.pt.trace.json.gz").read_bytes()
    data = data if packed else gzip.decompress(data)
    (cut := tmp_path / "cut.json").write_bytes(data[: len(data) // 2])
    record = read_outside(cut)
    steps = record.frame("steps").step.tolist()
    assert steps in ([4, 5, 6, 7], [4, 5, 6, 7, 8])
    assert says(record, f"cut.json is cut off after {len(steps)} steps")
    assert ms_a_step(record, 0)["wait"] == pytest.approx(ms_a_step(ddp, 0)["wait"], rel=0.1)


def test_a_cut_at_any_character_is_a_cut(tmp_path):
    last = event("aten::\u00e9", -1.5e-9, 1, done=True, parent=None)
    text = json.dumps({"traceEvents": [*gpu_step(0, 0), last], "traceName": "x"})
    for length in range(text.rindex('{"ph"') - 2, len(text)):
        (cut := tmp_path / "cut.json").write_text(text[:length])
        assert says(read_outside(cut), "cut off after 1 step,")


HEADER = {"distributedInfo": {"rank": 1, "world_size": 2, "groups": [{"size": 2}]}, "host_name": "hôte"}


@pytest.mark.parametrize(
    "value",
    [
        b'"a\ttab and a\nline end"',
        b'"stray \xff\xc3 bytes"',
        b'"\\udc80 \\ud83d\\ude00"',
        b"[NaN, -Infinity, Infinity, 1e400, 18446744073709551615]",
        b'"[1., NaN, -Infinity]"',
        b'[{"host_name": {"a": "}}, {"}}, {"b": 1}]',
    ],
)
@pytest.mark.parametrize("category", ["cpu_op", "user_annotation"])  # the first's arguments are passed over
def test_what_is_not_strict_json_is_mended(tmp_path, value, category):
    events = [event("odd", 0, 1, category, 9, odd="VALUE"), *gpu_step(0, 0)]
    clean = save(tmp_path / "trace.json", {"traceEvents": events} | HEADER)
    expected = read_outside(clean)
    clean.write_bytes(clean.read_bytes().replace(b'"VALUE"', value))
    record = read_outside(clean)
    assert record.frame("spans").equals(expected.frame("spans"))
    assert (record.info.hosts["worker"], record.info.limits) == (["", "hôte"], expected.info.limits)


def test_commas_may_follow_the_last_event_and_the_header(tmp_path):
    events, header = json.dumps(gpu_step(0, 0))[:-1], json.dumps(HEADER)[1:-1]
    (trace := tmp_path / "trace.json").write_text(f'{{"traceEvents": {events},\n], {header},\n}}\n')
    record = read_outside(trace)
    assert record.info.hosts["worker"] == ["", "hôte"]
    assert not says(record, "cut off")


@pytest.mark.parametrize(("fault", "problem"), [('{"ph": "X"}', "an event"), ("oops", "this is not JSON")])
def test_a_fault_deep_in_a_trace_has_its_line(tmp_path, fault, problem):
    lines = [json.dumps(event("aten::add", n, n + 1, size=n)) for n in range(500)]
    lines[400] = f"  {fault}"
    (bad := tmp_path / "bad.json").write_text("[" + ",\n".join(lines) + "]")
    with pytest.raises(DataError, match=f"line 401, column 3: {problem}"):
        read_outside(bad)


def test_a_killed_mxnet_process_leaves_no_closing_brackets(tmp_path):
    text = unpacked(MXNET / "rank1_profile.json.gz")
    (cut := tmp_path / "rank1_profile.json").write_text(text[: text.rindex("]")])
    record = read_outside(cut)
    assert len(record.frame("spans").query("phase == 'pushpull' and rank == 1")) == 48
    assert says(record, "rank1_profile.json is cut off")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"hello", "is not a PyTorch trace"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not text"),
        (gzip.compress(b"hello")[:-8] + bytes(8), "is damaged gzip"),
        (b'{"traceEvents": [\n{"ph": "M"},\n{"ph" "X"}]}', "line 3, column 7: this is not JSON"),
        (
            b'{"traceEvents": [\n{"ph": "X", "name": "a", "ts": "soon", "dur": 1}]}',
            "line 2, column 1: an event",
        ),
        (b'{"traceEvents": [{"ph": "X", "name": "a", "ts": NaN, "dur": 1}]}', "column 18: an event"),
        (b'{"traceEvents": [7]}', "column 18: an event"),
        (b'{"traceEvents": [' + b"9" * 5000 + b"]}", "too long or too deeply nested"),
        (b'{"traceEvents": ' + b"[" * 100_000, "too long or too deeply nested"),
        (b'{"schemaVersion": 1, "baseTimeNanoseconds": 1e999999999, "traceEvents": []}', "whole numbers"),
        (b'{"traceEvents": []} {"traceEvents": []}', "more follows the end"),
        (b'{"traceEvents": []}', "none of PyTorch's or MXNet's operators"),
        (b'{"traceEvents": [{"ph', "is cut off before"),
        (b'{"schemaVersion": 1, "traceEvents": []}', "has no steps"),
        (b'{"schemaVersion": 1, "distributedInfo": {"rank": -1}, "traceEvents": []}', "distributedInfo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_place(tmp_path, content, message):
    (bad := tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(DataError, match=rf"bad\.json.*{message}"):
        read_outside(bad)


def test_a_folder_must_hold_one_job(tmp_path):
    with pytest.raises(DataError, match="nowhere cannot be read"):
        read_outside(tmp_path / "nowhere")
    with pytest.raises(DataError, match="and has no PyTorch traces"):
        read_outside(tmp_path)
    save(tmp_path / "a.json", ddp_trace(0))
    shutil.copy(MXNET / "rank1_profile.json.gz", tmp_path / "b.json")
    with pytest.raises(DataError, match=r"mixes a.json \(PyTorch profiler\) and b.json"):
        read_outside(tmp_path)
    save(tmp_path / "b.json", ddp_trace(1) | {"distributedInfo": {"rank": 1, "world_size": 8}})
    with pytest.raises(DataError, match="different jobs"):
        read_outside(tmp_path)


def test_the_size_limit_is_on_unpacked_bytes(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 500_000)
    with pytest.raises(DataError, match=r"rank0.pt.trace.json.gz holds more than 0.5 MB unpacked"):
        read_outside(DDP)
