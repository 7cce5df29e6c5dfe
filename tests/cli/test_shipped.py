"""Every configuration that the project ships, and what the deployment files must agree on."""

import re
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from laneway.cli.main import app
from laneway.config.loading import load_config

DEPLOY = Path("deploy")
COMPOSE = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]


def configurations():
    """Whatever has `backends` at its top level. The chart's are checked once they are rendered."""
    texts = {str(path): path.read_text() for path in sorted(DEPLOY.rglob("*.y*ml"))}
    for page in (Path("README.md"), *sorted(Path("docs").glob("*.md"))):
        blocks = re.findall(r"^```ya?ml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        texts |= {f"{page}#{number}": block for number, block in enumerate(blocks, 1)}
    return {name: text for name, text in texts.items() if re.search("(?m)^backends:", text)}


SHIPPED = configurations()


def test_the_search_for_configurations_finds_them():
    files = {name.partition("#")[0] for name in SHIPPED}
    assert {"README.md", "deploy/laneway.yaml", "deploy/compose/gateway/laneway.yaml"} <= files


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_configuration_passes_a_strict_check(name, tmp_path):
    (path := tmp_path / "laneway.yaml").write_text(SHIPPED[name])
    result = CliRunner().invoke(app, ["check", "--strict", str(path)])
    assert result.exit_code == 0, result.output


def test_the_image_runs_as_a_numbered_user_and_is_sent_all_that_the_wheel_needs():
    assert re.search(r"(?m)^USER [1-9]\d*:\d+$", (DEPLOY / "Dockerfile").read_text())
    sent = re.findall(r"(?m)^!(.+)", Path(".dockerignore").read_text())
    assert all(Path(name).exists() for name in sent)
    assert {"README.md", "constraints.txt", "pyproject.toml", "router", "backends"} <= set(sent)


@pytest.mark.parametrize("name", COMPOSE)
def test_compose_publishes_on_loopback_alone_and_mounts_files_that_exist(name):
    assert all(port.startswith("127.0.0.1:") for port in COMPOSE[name].get("ports", ()))
    sources = [volume.partition(":")[0] for volume in COMPOSE[name]["volumes"]]
    assert all((DEPLOY / "compose" / each).exists() for each in sources if each.startswith("."))


def test_compose_waits_for_the_gateway_to_drain():
    config = load_config(DEPLOY / "compose/gateway/laneway.yaml")
    need_s = config.shutdown_delay_s + config.shutdown_grace_s + 10
    assert int(COMPOSE["gateway"]["stop_grace_period"].removesuffix("s")) >= need_s
