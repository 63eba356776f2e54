import os
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_every_deployment_names_a_flow_of_ours():
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        package, folder, module, function = deployment["entrypoint"].split(".")
        assert (package, folder) == ("tensordrift", "flows")
        assert f"\ndef {function}(" in (ROOT / "flows" / f"{module}.py").read_text()


def test_every_template_script_and_sample_goes_into_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    packed = {
        path
        for package, globs in patterns.items()
        for glob in globs
        for path in ROOT.joinpath("src", *package.split(".")).glob(glob)
    }
    held = {Path(top, name) for top, _, names in os.walk(ROOT / "src/tensordrift", followlinks=True) for name in names}
    assert {path for path in held - packed if path.suffix not in (".py", ".pyc") and path.name[0] != "."} == set()
    assert all((path.parent / "__init__.py").exists() for path in held if path.suffix == ".py")
