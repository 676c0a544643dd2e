"""Messages for the user, and the formatting of numbers in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

type Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    """Something that the user should know. It is output only: no decision reads its fields."""

    severity: Severity
    code: str
    message: str
    leads: bool = False  # It changes the meaning of every figure, so it is shown first.


type Findings = tuple[Finding, ...]


@dataclass(frozen=True)
class Step:
    """A shell command to run next."""

    command: str
    reason: str


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_percent(fraction: float) -> str:
    """Format with one decimal, but never round a fraction inside (0, 1) to 0% or 100%."""
    if 0 < fraction < 0.0005 or 0.9995 <= fraction < 1:
        return "under 0.1%" if fraction < 0.5 else "over 99.9%"
    return f"{fraction:.1%}"


def format_truncated_list(items: Sequence[str], max_items: int = 4) -> str:
    remainder = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + remainder


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that a name in the data cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
