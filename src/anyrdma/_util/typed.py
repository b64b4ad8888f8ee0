"""Reading what people type into variables and on the command line."""

import os
import re

#: These come along from YAML, from files of variables that no shell reads, and from web pages.
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_TIME = re.compile(r"(.*?)\s*(s|ms|us|µs|μs)?", re.DOTALL)
_PER_SECOND = {None: 1, "s": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "μs": 1e6}
#: Up to three digits, what may separate thousands, three more digits, and perhaps a unit.
_GROUPED = re.compile(r"(?<![0-9])([0-9]{1,3})(?=([,'\s])([0-9]{3})(?![0-9])(\w?))")


def unquoted(text: str) -> str:
    """Return ``text`` without the spaces and quotes around it."""
    return text.strip().strip(_QUOTES).strip()


def variable(name: str) -> str:
    """Return the value of an environment variable, which is empty if it is not set."""
    return unquoted(os.environ.get(name, ""))


def parse_seconds(text: str) -> float:
    match = _TIME.fullmatch(unquoted(text).lower())
    assert match
    try:
        return float(match[1]) / _PER_SECOND[match[2]]
    except ValueError:
        raise ValueError("it must be a time, such as 0.5 (seconds) or 500ms") from None


def check_unambiguous(numbers: str, most: int) -> None:
    """Refuse a list in which two items could also be one number, such as ``65,536``.

    :param most: the largest that an item can be, which leaves no doubt about ports ``80,443``
    """
    for high, separator, low, unit in _GROUPED.findall(numbers):
        # Powers of two, as in 64,256, are what lists of sizes are made of.
        is_list = unit or int(high + low) > most or _are_powers_of_two(int(high), int(low))
        if low.startswith("0") or not is_list:
            raise ValueError(
                f"{high}{separator}{low} may be one number or two; "
                f"write {high}{low}, or '{high}, {int(low)}' with a comma and a space"
            )


def _are_powers_of_two(*numbers: int) -> bool:
    return all(number.bit_count() == 1 for number in numbers)
