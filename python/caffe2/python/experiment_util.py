"""A log of a training run, with a row of comma-separated values for each report."""

import csv
import io
import logging
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class ExternalLogger:
    """Another place that the reports go to."""

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        """Hears the program's arguments once, with the `experiment_id` and the `hostname`."""
        raise NotImplementedError(f"{type(self).__name__} has no set_runtime_args")

    def log(self, log_dict: dict[str, Any]) -> None:
        """Hears one report."""
        raise NotImplementedError(f"{type(self).__name__} has no log")


class ModelTrainerLog:
    """Writes to `<expname>_<date>_<time>.log` in the current folder, after a comment with the program's arguments."""

    def __init__(self, expname: str, runtime_args: Any, external_loggers: Sequence[Any] | None = None) -> None:
        self.experiment_id = f"{expname}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.filename = f"{self.experiment_id}.log"
        self.external_loggers = list(external_loggers or ())
        self.headers: list[str] | None = None
        self.last_input_count = 0
        self.logstr(f"# {runtime_args}")
        for logger in self.external_loggers:
            arguments = runtime_args if isinstance(runtime_args, Mapping) else vars(runtime_args)
            logger.set_runtime_args(
                {**arguments, "experiment_id": self.experiment_id, "hostname": socket.gethostname()}
            )
        self.start_time = self.last_time = time.time()

    def logstr(self, str: str) -> None:
        """Adds a line as it is."""
        with open(self.filename, "a", encoding="utf-8") as file:
            print(str, file=file)
        logging.getLogger("experiment_logger").info(str)

    def log(self, input_count: int, batch_count: int, additional_values: Mapping[str, Any]) -> None:
        """Reports how many inputs and batches have been seen in all, and any other figures."""
        now = time.time()
        seconds = now - self.last_time
        new_inputs = input_count - self.last_input_count
        report = {
            "time_spent": seconds,
            "cumulative_time_spent": now - self.start_time,
            "input_count": new_inputs,
            "cumulative_input_count": input_count,
            "cumulative_batch_count": batch_count,
            "inputs_per_sec": new_inputs / seconds if seconds > 0 else 0.0,
            **{name: additional_values[name] for name in sorted(additional_values)},
        }
        self.last_time = now
        self.last_input_count = input_count
        if self.headers is None:
            self.headers = list(report)
            self._add_row(self.headers)
        self._add_row(report.values())
        for logger in self.external_loggers:
            try:
                logger.log(report)
            except Exception:
                logging.getLogger("experiment_logger").exception("an external logger failed, and training goes on")

    def _add_row(self, values: Iterable[Any]) -> None:
        row = io.StringIO()
        csv.writer(row).writerow(map(format, values))
        self.logstr(row.getvalue().removesuffix("\r\n"))
