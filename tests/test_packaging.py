import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    on_disk = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in listed["package-dir"].items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert on_disk == set(listed["packages"])


def test_every_deployment_names_a_flow_of_ours():
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        package, folder, module, function = deployment["entrypoint"].split(".")
        assert (package, folder) == ("tensordrift", "flows")
        assert f"\ndef {function}(" in (ROOT / "flows" / f"{module}.py").read_text()
