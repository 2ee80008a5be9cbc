"""Covariance and dependence graphs of tensor-valued samples, from arrays, Arrow streams or Parquet of any size."""

import importlib
from typing import TYPE_CHECKING

from kronfusion._native import VERSION

if TYPE_CHECKING:
    from kronfusion._estimators import Estimator, FlipFlop, Gemini, TeraLasso, Tlasso, load
    from kronfusion._sql import register, sql, write_parquet

__version__ = VERSION
__all__ = ["Estimator", "FlipFlop", "Gemini", "TeraLasso", "Tlasso", "load", "register", "sql", "write_parquet"]

if not TYPE_CHECKING:
    # The command imports this package too, and must not wait a second for scikit-learn.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'kronfusion' has no attribute {name!r}")
        module = "_sql" if name in ("register", "sql", "write_parquet") else "_estimators"
        return getattr(importlib.import_module(f"kronfusion.{module}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
