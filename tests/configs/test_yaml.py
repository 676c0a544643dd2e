import pytest
import yaml

from anchorfit import ConfigError
from anchorfit.io.yaml_document import Document


def test_merge_keys_are_applied_as_pyyaml_applies_them():
    text = """
a: &a {x: a, y: a}
b: &b {<<: *a, y: b, z: b}
c: {x: c, <<: [*b, {z: late, w: late}], "<<": kept}
"""
    assert Document(text, "a.yaml").get_value("c") == yaml.safe_load(text)["c"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a: [" + "1," * 250_000 + "]", "limit of 250,000 values"),
        (
            "k0: &k0 [1, 1]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(30)),
            "values",
        ),
        ("a: " + "[" * 65 + "]" * 65, "64 levels"),
        ("a: &a " + "[" * 40 + "]" * 40 + "\nb: " + "[" * 40 + "*a" + "]" * 40, "64 levels"),
        ("a: &a [*a]", "refers to itself"),
        ("a: {<<: 3}", "expected a mapping"),
    ],
    ids=range(6),
)
def test_yaml_past_a_limit_is_refused(text, problem):
    with pytest.raises(ConfigError, match=problem):
        Document(text, "a.yaml")
