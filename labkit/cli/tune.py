"""Find the quickest settings for a job. It takes the flags of `train`, and chooses those left out."""

import argparse
from pathlib import Path

from labkit.cli import clusters, train
from labkit.cli.pictures import add_plot_flag, check_plot_file
from labkit.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_job_arguments(parser)
    parser.add_argument(
        "--table", type=Path, metavar="FILE", help="also write every choice that ran to this CSV file"
    )
    add_plot_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    from labkit import tune

    check_plot_file(arguments.plot)
    if arguments.table and (arguments.table.is_dir() or not arguments.table.parent.is_dir()):
        raise ConfigError("--table should name a file, in a folder that exists.")
    settings = train.to_settings(arguments)
    with clusters.opened(arguments, train.processes_for(settings)) as cluster:
        found = tune(**{"cluster": cluster} | settings)
    print(found)
    if arguments.table:
        found.table.to_csv(arguments.table, index=False)
    if arguments.plot:
        found.plot().savefig(arguments.plot, dpi=150)
    return 0 if found.is_complete else 130
