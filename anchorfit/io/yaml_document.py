"""YAML as plain data with line numbers. No Python tag is ever constructed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

import yaml
lazy import msgspec

from anchorfit import limits
from anchorfit.arrays import Row, Rows
from anchorfit.errors import ConfigError
from anchorfit.io.files import read_text

type Number = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]  # The bounds exclude NaN.
type NonEmpty[T] = Annotated[tuple[T, ...], msgspec.Meta(min_length=1)]

# libyaml parses ten times as fast, but accepts text that the trainers' safe_load rejects, so it
# takes only long texts. Its composer is not used, as that cannot be given a limit.
_FastParser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LONG_TEXT_CHARS = 2**16
_CONSTRUCTOR = yaml.constructor.SafeConstructor()
_TYPED_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool")]


class _Composer(yaml.composer.Composer, yaml.resolver.Resolver):
    """Applies merge keys, and limits the number of values with aliases expanded."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        parser = (_FastParser if len(text) > _LONG_TEXT_CHARS else yaml.BaseLoader)(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event = parser.get_event
        self.value_count = 0
        self.alias_sizes: dict[str, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event, start = self.peek_event(), self.value_count
        self.value_count += self.alias_sizes.get(event.anchor, 1)
        if self.value_count > limits.YAML_VALUES:
            raise ValueError(f"it expands to more than the limit of {limits.YAML_VALUES:,} values")
        node: Any = super().compose_node(parent, index)
        if event.anchor:
            self.alias_sizes[event.anchor] = self.value_count - start
        if isinstance(event, yaml.MappingStartEvent):
            _CONSTRUCTOR.flatten_mapping(node)
        return node


class Document:
    """A YAML mapping. Keys may be dotted paths; of a repeated key the last counts, as in PyYAML."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        try:
            # Text pasted from a web page has no-break spaces. The replacement keeps positions.
            root = _Composer(text.replace(":\xa0", ": ")).get_single_node()
            if isinstance(root, yaml.MappingNode):
                convert_node(root, typed=True)  # No later conversion can fail.
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ConfigError(
                f"{name}:{line}: cannot be read as YAML: {error.problem}. Fix that line."
            ) from error
        except RecursionError as error:
            raise ConfigError(f"{name}: is nested too deeply to be read as YAML.") from error
        except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
            problem = str(error).partition("\n")[0]
            raise ConfigError(f"{name}: cannot be read as YAML: {problem}.") from error
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(
                f"{name}: is empty, or has no `key: value` lines. Check that it is the right file "
                "and, if a command wrote it, why that failed."
            )
        self.root = root

    @classmethod
    def read_file(cls, path: Path) -> Self:
        return cls(read_text(path, limits.CONFIG_FILE_BYTES), str(path))

    @property
    def keys(self) -> list[str]:
        """The top-level keys, repeats included."""
        return [str(convert_node(key)) for key, _ in self.root.value]

    def find_entry(self, key: str) -> tuple[yaml.Node, yaml.Node] | None:
        """The nodes of a key and its value."""
        found: tuple[yaml.Node, yaml.Node] | None = self.root, self.root
        for part in key.split("."):
            if found is None or not isinstance(found[1], yaml.MappingNode):
                return None
            found = next((pair for pair in found[1].value[::-1] if pair[0].value == part), None)
        return found

    def get_value(self, key: str, *, typed: bool = False) -> Any:
        """None if the key is absent or empty. Scalars are strings, unless `typed` is set."""
        entry = self.find_entry(key)
        return entry and convert_node(entry[1], typed=typed)

    def format_location(self, key: str) -> str:
        entry = self.find_entry(key)
        line = f":{entry[0].start_mark.line + 1}" if entry else ""
        return f"{self.name}{line}: `{key}`"

    def raise_error(self, key: str, problem: str) -> NoReturn:
        raise ConfigError(f"{self.format_location(key)} {problem}.")

    def validate_value(
        self, key: str, value: object, schema: Any, expected: str, *, strict: bool = True
    ) -> Any:
        """Convert the value of `key` to the type `schema`, which `expected` describes."""
        try:
            return msgspec.convert(value, schema, strict=strict)
        except (msgspec.ValidationError, UnicodeError) as error:
            self.raise_error(key, f"must be {expected}, but is {value!r:.60}: {error}")

    def get_number(self, key: str) -> float | None:
        value = self.get_value(key, typed=True)
        return None if value is None else self.validate_numbers(key, [value])[0]

    def validate_numbers(self, key: str, values: Iterable[object]) -> Row:
        return tuple(self.validate_value(key, value, Number, "a number") for value in values)

    def get_rows(self, key: str, *, strict: bool = True) -> Rows:
        expected = "a list of rows of numbers, such as [[10, 13], [30, 61]]"
        value, schema = self.get_value(key, typed=True), NonEmpty[NonEmpty[Number]]
        return tuple(self.validate_value(key, value, schema, expected, strict=strict))


def convert_node(node: yaml.Node, *, typed: bool = False, depth: int = 0) -> Any:
    """With `typed`, numbers and booleans follow YAML 1.1: 010 is 8, and 1e1 is a string."""
    if depth > limits.NESTING:
        raise ValueError(f"it is over {limits.NESTING} levels deep, or an alias refers to itself")
    if isinstance(node, yaml.SequenceNode):
        return [convert_node(item, typed=typed, depth=depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        depth += 1
        return {
            str(convert_node(key, depth=depth)): convert_node(value, typed=typed, depth=depth)
            for key, value in node.value
        }
    if typed and node.tag in _TYPED_TAGS:
        return _CONSTRUCTOR.yaml_constructors[node.tag](_CONSTRUCTOR, node)
    return None if node.tag == "tag:yaml.org,2002:null" else node.value


def find_node_end(node: yaml.Node) -> int:
    """Where a node's text ends. A block list's own end mark includes the comments after it."""
    is_block = isinstance(node, yaml.SequenceNode) and not node.flow_style
    return find_node_end(node.value[-1]) if is_block else int(node.end_mark.index)
