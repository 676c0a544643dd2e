"""Fit and check anchor boxes under each detector's own rules. docs/python.md is the guide."""

from anchorfit.errors import AnchorfitError, ConfigError, LabelError, OptionError

# Lazy, so that `anchorfit --help` does not import numpy.
lazy from anchorfit.api import check, compare, fit
lazy from anchorfit.api.exporting import export, write_into
lazy from anchorfit.api.geometry import Assignment, decode, encode, explain, match, tile
lazy from anchorfit.api.output import save, to_json, to_text, to_yaml
lazy from anchorfit.api.sweeping import sweep
lazy from anchorfit.api.tiling import write_tiles
lazy from anchorfit.report import Report, Sweep

__version__ = "0.3.0"

__all__ = [
    "AnchorfitError",
    "Assignment",
    "ConfigError",
    "LabelError",
    "OptionError",
    "Report",
    "Sweep",
    "check",
    "compare",
    "decode",
    "encode",
    "explain",
    "export",
    "fit",
    "match",
    "save",
    "sweep",
    "tile",
    "to_json",
    "to_text",
    "to_yaml",
    "write_into",
    "write_tiles",
]
