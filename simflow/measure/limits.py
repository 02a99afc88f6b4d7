"""The most that the readers of measurements accept. All are far above real use."""

from simflow.errors import InputError

MAX_FILE_MIB = 256
MAX_FILES_IN_FOLDER = 10_000
MAX_LINES = 5_000_000
MAX_ROWS = 100_000
MAX_RUNS = 10_000
MAX_JSON_VALUES = 10_000_000
MAX_GPUS = 1 << 20
MIN_TIME_US, MAX_TIME_US = 1e-3, 1e12


def check_count(count: int, limit: int, plural_noun: str, line: int | None = None) -> None:
    if count > limit:
        cause = f"it holds over {limit:,} {plural_noun}, which is the limit"
        raise InputError(cause, "Split it, or keep only the runs you need", line=line)


def is_valid_time(time_us: float) -> bool:
    """False for NaN, infinite, zero and negative times too."""
    return MIN_TIME_US <= time_us <= MAX_TIME_US
