"""Answers that students might give, each as an edit of the worked solution: see `lessons.edited`."""

TO_EVERY_RANK = """others = [(rank + hop) % n for hop in range(1, n)]
for other in others: comm.send(chunks[other], other)
for other in others: comm.recv(chunks[rank], other, add=True)
for other in others: comm.send(chunks[rank], other)
for other in others: comm.recv(chunks[other], other)"""

WHOLE_ARRAYS_ROUND = """passing = x.copy()
for _ in range(n - 1):
    comm.send(passing, right)
    comm.recv(passing, left)
    x += passing"""

ONE_CHUNK_AT_A_TIME = """for first, chunk in enumerate(chunks):
    for hop in range(2 * (n - 1)):
        if rank == (first + hop) % n: comm.send(chunk, right)
        if rank == (first + hop + 1) % n: comm.recv(chunk, left, add=hop < n - 1)"""

IN_TWO_LOOPS = """for hop in range(n - 1):
    sending = comm.isend(chunks[(rank - hop) % n], to=right)
    comm.recv(chunks[(rank - hop - 1) % n], left, add=True)
    sending.wait()
for hop in range(n - 1):
    comm.send(chunks[(rank + 1 - hop) % n], right)
    comm.recv(chunks[(rank - hop) % n], left)"""

MEAN_BY_ALLREDUCE = "w[:] = target\ncomm.allreduce(w)\nreturn w / comm.size"
LONGEST_ALLREDUCE = """sums = spans[spans.phase == "allreduce"]
return (sums.end - sums.start).groupby(sums["rank"]).sum().idxmax()"""
SLOW_BACKWARD = """passes = spans[spans.phase == "backward"]
seconds = (passes.end - passes.start).groupby(passes["rank"]).sum()
return seconds.idxmax() if seconds.max() > 1.2 * seconds.median() else None"""
BUSIEST = """work = spans.query("lane == 'main' and phase != 'wait'")
seconds = (work.end - work.start).groupby(work["rank"]).sum() / (spans.step.max() + 1)
return int(seconds.idxmax()) if seconds.max() - seconds.median() > 0.02 else None"""
ALLREDUCE_THEN_SLICE = """gradient = gradient_of(comm.allgather(my_weights).ravel())
comm.allreduce(gradient)
my_velocity[:] = 0.9 * my_velocity + np.split(gradient, comm.size)[comm.rank] / comm.size
my_weights -= 0.1 * my_velocity"""
GATHERED_MATRICES = (
    "return np.maximum(x @ np.hstack(comm.allgather(my_up)), 0) @ np.vstack(comm.allgather(my_down))"
)
GPIPE = 'return [(kind, m) for kind in ("forward", "backward") for m in range(micro_batches)]'
STRICT_TURNS = 'return [(kind, m) for m in range(micro_batches) for kind in ("forward", "backward")]'

# The exercise, the old text, the new, and what the checker must then say.
WRONG = [
    ("seconds-in", None, "return 1.0", "end - start"),
    ("seconds-in", "role == 'worker' and ", "", "role column"),
    ("seconds-in", "rank == @rank and ", "", "this rank"),
    ("seconds-in", ".sum()", ".mean()", "Add up"),
    ("seconds-in", "return (", "(", "must end with a return"),
    ("seconds-in", "spans.end", "spans.stop", "At line 4 of your cell"),
    ("combine", None, "return 2", "counts for more"),
    ("combine", None, "return sum(means) / len(means)", "counts for more"),
    ("combine", " / sum(counts)", "", "Expected"),
    ("combine", None, "return (means[0] * counts[0] + means[1] * counts[1]) / sum(counts)", "Expected"),
    ("combine", None, "return 'two'", "'two'"),
    ("efficiency", " / step / workers", " / step", "Divide"),
    ("efficiency", " + exchange", "", "Expected"),
    ("efficiency", " + exchange", " + exchange / workers", "Expected"),
    ("efficiency", "return ", "return 100 * ", "Expected"),
    ("fit", None, "return 4", "50 updates"),
    ("fit", None, MEAN_BY_ALLREDUCE, "50 updates"),
    ("fit", "range(50)", "range(49)", "49 updates"),
    ("fit", "w - target", "target - w", "Push w - target"),
    ("fit", "learning_rate=0.1", "learning_rate=0.2", "Expected"),
    ("fit", '    kv.init("w", w)\n', "", "every rank to finish"),
    ("push-seconds", " / servers", "", "one link"),
    ("push-seconds", " * workers", "", "each worker"),
    ("push-seconds", "workers / servers", "(workers // servers)", "Expected"),
    ("staleness", "version + 1", "version", "The last push"),
    ("staleness", "get(rank, 0)", "get(rank, version)", "or the start"),
    ("staleness", None, "return [len(set(order)) - 1] * len(order)", "Expected"),
    ("staleness", None, "return 0", "Return a list"),
    ("ring", None, TO_EVERY_RANK, "send only to rank 1"),
    ("ring", None, WHOLE_ARRAYS_ROUND, "one chunk each"),
    ("ring", None, ONE_CHUNK_AT_A_TIME, "all ranks send at once"),
    ("ring", "add=hop < n - 1", "add=True", "should be"),
    ("ring", None, "comm.allreduce(x)", "Use only send"),
    ("ring", None, "comm.recv(x, left)", "on paper"),
    ("ring-seconds", "2 * (n - 1)", "2 * n", "Count the hops"),
    ("ring-seconds", "nbytes / n", "nbytes", "one chunk"),
    ("ring-seconds", "latency + ", "", "Count the hops"),
    ("ring-seconds", "latency + nbytes / n / rate", "max(latency, nbytes / n / rate)", "both the latency"),
    ("best-bucket", None, "return 6", "derivative"),
    ("best-bucket", "math.sqrt", "", "derivative"),
    ("best-bucket", "alpha / backward_seconds", "alpha * backward_seconds", "derivative"),
    ("feedback", None, "gradient[:] = compress(gradient)\nreturn gradient, residual", "Nothing may be lost"),
    ("feedback", "compress(owed)", "np.round(owed)", "Send what compress makes"),
    ("feedback", "gradient + residual", "gradient", "left out before"),
    ("feedback", "owed - sent", "gradient - sent", "Nothing may be lost"),
    ("feedback", "return sent, owed - sent", "return sent", "a pair"),
    ("speedup", None, "return ratio", "pulls stays"),
    ("speedup", None, "return min(ratio, 2)", "pulls stays"),
    ("speedup", "1 / (", "(", "Expected"),
    ("mysteries", None, "return 'straggler', 1", "In mystery 2"),
    ("mysteries", '("server", 1)', '("server", 0)', "The bottleneck is right"),
    ("mysteries", None, "return 'straggler'", "a pair"),
    ("find-straggler", None, "return None", "waits least"),
    ("find-straggler", None, LONGEST_ALLREDUCE, "waits least"),
    ("find-straggler", None, SLOW_BACKWARD, "Any phase"),
    ("find-straggler", " if is_ahead else None", "", "nothing is wrong"),
    ("cheapest", None, "return '100gbe'", "they reach"),
    ("cheapest", "0.8 *", "0.7 *", "they reach"),
    ("cheapest", "run.what_if(workers=1)", "run", "one worker alone"),
    ("cheapest", "return None", "return networks[-1]", "Expected: None"),
    ("state-bytes", None, "return 16 * parameters / workers", "weights 4, gradients 4, optimizer 8"),
    ("state-bytes", "8 / workers if stage >= 1 else 8", "4 / workers if stage >= 1 else 4", "optimizer 8"),
    ("state-bytes", "stage >= 2", "stage > 2", "stage=2"),
    ("sharded-step", None, ALLREDUCE_THEN_SLICE, "only its own shard"),
    ("sharded-step", " / comm.size", "", "not their sum"),
    ("sharded-step", "my_velocity *= 0.9", "my_velocity = 0.9 * my_velocity", "look at my_velocity"),
    ("sharded-step", "my_weights -= 0.1", "my_weights = my_weights - 0.1", "in place"),
    ("sharded-step", "gradient_of(weights)", "gradient_of(my_weights)", "takes all"),
    ("split-mlp", "np.split(up, size, axis=1)[rank]", "up", "equal part"),
    ("split-mlp", "up, size, axis=1", "up, size, axis=0", "every rank to finish"),
    ("split-mlp", "axis=0)[rank]", "axis=0)[0]", "same units"),
    ("split-mlp", "    comm.allreduce(y)\n", "", "whole result"),
    ("split-mlp", "return y", "return comm.allreduce(y)", "works in place"),
    ("split-mlp", "return y", "return y / comm.size", "one term of a sum"),
    ("split-mlp", "y = np.maximum(x @ my_up, 0) @ my_down", GATHERED_MATRICES, "just one allreduce"),
    ("tensor-seconds", "4 * layers", "2 * layers", "How many"),
    ("tensor-seconds", "2 * tokens", "4 * tokens", "bytes takes"),
    ("tensor-seconds", "2 * (n - 1) / n", "2", "Expected"),
    ("1f1b", None, GPIPE, "to hold at most"),
    ("1f1b", None, STRICT_TURNS, "as with GPipe"),
    ("1f1b", "stages - 1 - stage,", "stages - stage,", "to hold at most"),
    ("1f1b", "stages - 1 - stage,", "stage,", "deadlocks"),
    ("1f1b", "min(stages - 1 - stage, micro_batches)", "stages - 1 - stage", "micro-batch from 0 to 0"),
    ("1f1b", '        yield "backward", number\n', "", "never does backward"),
    ("micro-batches", "math.ceil", "int", "least whole"),
    ("micro-batches", " * (1 - bubble)", "", "least whole"),
    ("micro-batches", ", 1)", ", 0)", "stages=1"),
    ("best-interval", "2 * ", "", "half an interval"),
    ("best-interval", "math.sqrt", "", "derivative"),
    ("best-interval", None, "return mtbf / 2", "derivative"),
    ("round-seconds", None, "return max(arrivals)", "once it has 3 pushes"),
    ("round-seconds", "sorted(arrivals)", "arrivals", "whichever workers"),
    ("round-seconds", "len(arrivals) - backups - 1", "-backups", "Expected"),
    ("count-parameters", "(1 + kv_heads / heads)", "2", "narrower"),
    ("count-parameters", "3 * hidden", "2 * hidden", "three for its MLP"),
    ("count-parameters", "2 * vocab", "vocab", "Two more"),
    ("step-seconds", "6 *", "2 *", "operations"),
    ("step-seconds", " * mfu", "", "mfu"),
    ("step-seconds", " * 1e12", " * 1e9", "1e12"),
    ("plan", None, "return dict(kvstore='fsdp')", "fits in 82.5 GB"),
    ("plan", "accumulate=32", "accumulate=30", "divides 32"),
    ("plan", "accumulate=32", "accumulate=64", "divides 32"),
    ("plan", "accumulate=32", "accumulate=0", "labkit can run"),
    ("plan", None, "return dict(kvstore='fsdp', recompute='full')", "nothing recomputes"),
    ("plan", "accumulate=32", "accumulate=32, balance_stages=True, schedule='gpipe'", "activations"),
    ("plan", None, "return dict(kvstore='fsdp', tensor_parallel=8, accumulate=8)", "at most 11.5 s"),
    ("plan", "pipeline_parallel=4", "pipeline_parallel=5", "labkit can run"),
    ("plan", "accumulate=32", "accumulate=32, workers=192", "are fixed"),
]

# Right, though unlike the worked solution.
RIGHT = [
    ("combine", None, "return np.average(means, weights=counts)"),
    ("fit", "return w", "return float(w[0])"),
    ("fit", 'kv.push("w", w - target)\n        kv.pull("w", w)', 'kv.pushpull("w", w - target, w)'),
    ("staleness", "return result", "return np.array(result)"),
    ("ring", None, IN_TWO_LOOPS),
    (
        "feedback",
        None,
        "residual += gradient\nsent = compress(residual)\nresidual -= sent\nreturn [sent, residual]",
    ),
    ("find-straggler", None, BUSIEST),
    (
        "split-mlp",
        "np.split(up, size, axis=1)[rank], np.split(down, size, axis=0)[rank]",
        "up[:, rank::size], down[rank::size]",
    ),
    ("plan", "accumulate=32", "accumulate=32, schedule='interleaved', virtual_stages=2"),
]
