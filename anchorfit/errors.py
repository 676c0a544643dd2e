"""Every error that bad input can cause. Each says where, what was found and what to do."""


class AnchorfitError(Exception):
    """The input or the options allow no answer; the command line exits 2."""


class LabelError(AnchorfitError):
    """A data set cannot be found or understood."""


class SplitError(LabelError):
    """A data set does not have the split asked for."""


class ConfigError(AnchorfitError):
    """An anchor config or a framework's model file cannot be understood or written."""


class OptionError(AnchorfitError):
    """An option is out of range, or does not go with the others."""


class GateError(ConfigError):
    """Anchors that fail the gate were to be installed; the command line exits 1."""
