"""The parts and methods of dates and timestamps."""

from datetime import date, datetime
from operator import attrgetter, methodcaller
from typing import Any

import polars as pl

from openetl_dagster.transforms.lambdas.dtypes import DATE, INT, TEXT
from openetl_dagster.transforms.lambdas.formatting import formatting, to_text
from openetl_dagster.transforms.lambdas.values import Kernel, Overloads, exact


def _python_type(type_: pl.DataType) -> type | None:
    return date if type_ == DATE else datetime if isinstance(type_, pl.Datetime) else None


def attribute(name: str) -> Overloads:
    def overloads(type_: pl.DataType) -> Kernel | None:
        if name == "days" and isinstance(type_, pl.Duration):
            day = 86_400 * {"ms": 10**3, "us": 10**6, "ns": 10**9}[type_.time_unit]
            return Kernel(INT, attrgetter(name), exact(lambda a: a.to_physical() // day))
        if hasattr(_python_type(type_), name):
            return Kernel(INT, attrgetter(name), exact(lambda a: getattr(a.dt, name)().cast(INT)))
        return None

    return overloads


def method(name: str, arguments: tuple[Any, ...], source: str) -> Overloads:
    def overloads(type_: pl.DataType) -> Kernel | None:
        if not hasattr(_python_type(type_), name):
            return None
        python = methodcaller(name)
        match name, arguments:
            case "strftime", (str(spec),) if spec:
                return formatting(spec, source)(type_)
            case "isoformat", ():
                return to_text(type_) if type_ == DATE else Kernel(TEXT, python)
            case "date", ():
                return Kernel(DATE, python, exact(lambda a: a.dt.date()))
            case "weekday" | "isoweekday", ():
                return Kernel(INT, python, exact(lambda a: a.dt.weekday().cast(INT) - int(name == "weekday")))
        return None

    return overloads
