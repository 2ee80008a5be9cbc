"""What choosing the penalty costs, in solves from a cold start at the penalty that is chosen."""

import inputs
from harness import Bench, header, row


def choice(bench: Bench) -> None:
    header("Choosing the penalty", "workload", "penalties tried", "seconds", "in cold solves")
    for workload in inputs.SOLVES:
        if workload.shape[0] <= 200:
            command = ["fit", workload.file(bench.data), "--method", "teralasso", "--mean", "zero"]
            seconds, model = bench.ours(*command), bench.result("model")
            cold = bench.ours(*command, "--rho", ",".join(map(repr, model["rho"])))
            row(workload.name, len(model["path"]), f"{seconds:.3g}", f"{seconds / cold:.1f}")
