"""Runs the benchmarks that are named, or `speed` and `graphs`. Start it with benches/run."""

import argparse
from pathlib import Path

from cluster import cluster
from graphs import graphs
from growth import growth
from harness import Bench
from interfaces import arrays, interfaces
from jobs import jobs
from layouts import layouts
from options import options
from speed import speed, sylvester, variety

if __name__ == "__main__":
    every = speed, variety, sylvester, options, layouts, jobs, graphs, interfaces, arrays, cluster, growth
    suites = {suite.__name__: suite for suite in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="where the inputs are kept between runs")
    parser.add_argument("suites", nargs="*", default="speed", choices=suites)
    arguments = parser.parse_args()
    arguments.data.mkdir(parents=True, exist_ok=True)
    for name in ["speed", "graphs"] if isinstance(arguments.suites, str) else arguments.suites:
        suites[name](Bench(arguments.binary, arguments.data))
