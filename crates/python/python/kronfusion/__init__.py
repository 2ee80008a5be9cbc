"""Covariance and dependence graphs of tensor-valued samples, from arrays, Arrow streams or files of any size."""

import importlib
from typing import TYPE_CHECKING

from kronfusion._native import VERSION

if TYPE_CHECKING:
    from kronfusion._estimator import Estimator
    from kronfusion._estimators import FlipFlop, Gemini, Sylvester, TeraLasso, Tlasso, load
    from kronfusion._inference import compare_models, edge_differences, edge_tests, report_tests, separability
    from kronfusion._inputs import KronfusionWarning
    from kronfusion._sql import register, sql, write_parquet

__version__ = VERSION
__all__ = [
    "Estimator",
    "FlipFlop",
    "Gemini",
    "KronfusionWarning",
    "Sylvester",
    "TeraLasso",
    "Tlasso",
    "compare_models",
    "edge_differences",
    "edge_tests",
    "load",
    "register",
    "report_tests",
    "separability",
    "sql",
    "write_parquet",
]

if not TYPE_CHECKING:
    # The command imports this package too, and must not wait a second for scikit-learn, which comes last.
    def __getattr__(name: str) -> object:
        for part in ("_inputs", "_sql", "_inference", "_estimators") if name in __all__ else ():
            found = getattr(importlib.import_module(f"kronfusion.{part}"), name, None)
            if found is not None:
                return found
        raise AttributeError(f"module 'kronfusion' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
