import pytest

from cnnreg.errors import UsageError
from cnnreg.registry.references import Reference, check_name, members


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vgg16-bn", Reference("vgg16-bn")),
        ("resnet50:12", Reference("resnet50", number=12)),
        ("Pets_v1.0@eu-prod", Reference("Pets_v1.0", alias="eu-prod")),
    ],
)
def test_a_reference_parses_and_prints_back(text, expected):
    assert Reference.parse(text) == expected
    assert str(expected) == text


@pytest.mark.parametrize(
    "text",
    ["", "a:", "a:x", "a:-1", "a:²", "a:99999999999", "a@", "a:1@b", "a b", "../a", "-a", "a+b", "a\x1b[2J"],
)
def test_a_malformed_reference_is_refused_in_printable_words(text):
    with pytest.raises(UsageError, match="NAME:NUMBER") as caught:
        Reference.parse(text)
    assert str(caught.value).isprintable()


def test_an_ensemble_splits_into_checked_members():
    assert members("a:1 + b@prod+c") == ["a:1", "b@prod", "c"]
    with pytest.raises(UsageError):
        members("a+")


@pytest.mark.parametrize("name", ["", "a:1", "a@b", "a+b", "a/b", "a\n", ".a", "é", "a" * 101])
def test_a_name_holds_nothing_that_a_reference_or_path_would_misread(name):
    with pytest.raises(UsageError, match="can't name a model"):
        check_name(name)
