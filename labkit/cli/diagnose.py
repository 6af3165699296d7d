"""Say why a run is slow: a saved run, or another program's traces or log."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", help="the folder of a saved run, or PyTorch traces, MXNet profiles or a training log"
    )
    parser.add_argument(
        "--fixes",
        action="store_true",
        help="also predict what each usual remedy would gain, on the virtual cluster",
    )


def main(arguments: argparse.Namespace) -> int:
    from labkit.analysis import summary
    from labkit.runs.run import load

    run = load(arguments.path)
    diagnosis = run.diagnose()
    print(f"{run.name}: {summary.headline(run._record)}")
    if run.error:
        print(run.error.summary)
    print(f"\n{diagnosis}")
    if "phases" in diagnosis.tables:
        milliseconds = (diagnosis.tables["phases"] * 1e3).round(2)
        print(f"\nms a step ({run.clock}):\n{milliseconds.to_string()}")
    if arguments.fixes:
        fixes = run.fixes()[["fix", "speedup", "catch"]].round(2)
        print(f"\nPredicted on the virtual cluster:\n{fixes.to_string(index=False)}")
    return 0
