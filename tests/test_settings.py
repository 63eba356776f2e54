import pytest

from tensordrift import InputError
from tensordrift.settings import load_settings


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "设置 a.yaml").write_bytes(text.encode(encoding))
        return load_settings(tmp_path / "设置 a.yaml")

    return from_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_only_its_own_keys(load, encoding):
    settings = load("# 注释\r\n\r\nrules:\r\n  max_unpaired: 5e-1\r\nresources:\r\n", encoding)
    assert settings.rules.max_unpaired == 0.5
    assert settings.resources == load_settings().resources


def test_an_empty_file_is_the_defaults(load):
    assert load("# nothing yet\n") == load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resources: {Worker: 2}", "resources: unknown key 'Worker'. Did you mean 'workers'"),
        ("rulez: {}", "Did you mean 'rules'"),
        ("resources: {workers: many}", "resources.workers: .* but found 'many'"),
        ("rules: {max_unpaired: 10}", "less than or equal to 1"),
        ("raw_files: [{dtype: bf17}]", r"raw_files\[0\].dtype: unknown dtype 'bf17'"),
        ("raw_files:\n- match: *.bin", "line 2: .* in quotes"),
        ("rules:\n\tmax_unpaired: 1", "line 2: .* not tabs"),
        ("rules: {}\nrules: {}", "line 2: 'rules' is given twice"),
        ("- a", "expected lines of 'key: value'"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a [*a]", "aliases"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError, match=f"a.yaml.*{message}"):
        load(text)


def test_another_encoding_is_named(load):
    with pytest.raises(InputError, match="line 2: the text is not UTF-8"):
        load("rules:\n# 注释\n", "gbk")
