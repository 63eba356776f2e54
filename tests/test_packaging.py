from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_every_deployment_names_a_flow_of_ours():
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        package, folder, module, function = deployment["entrypoint"].split(".")
        assert (package, folder) == ("tensordrift", "flows")
        assert f"\ndef {function}(" in (ROOT / "flows" / f"{module}.py").read_text()
