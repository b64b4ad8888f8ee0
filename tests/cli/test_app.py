import subprocess
import sys
from importlib import metadata

import pytest
from click.testing import CliRunner

from anyrdma._cli import main
from anyrdma._cli.app import app


def test_the_script_is_installed():
    [script] = metadata.entry_points(group="console_scripts", name="anyrdma")
    assert script.load() is main


def test_the_version_is_the_installed_one():
    printed = subprocess.check_output([sys.executable, "-m", "anyrdma", "--version"], text=True)
    assert printed == f"anyrdma {metadata.version('anyrdma')}\n"


@pytest.mark.parametrize("command", sorted(app.commands.keys() - {"run"}))
def test_every_command_that_reports_has_help_and_offers_json(command):
    result = CliRunner().invoke(app, [command, "-h"])
    assert result.exit_code == 0
    assert "--json" in result.stdout


@pytest.mark.parametrize("package", ["click", "rich"])
def test_without_the_extra_it_is_named(package):
    program = f"import sys; sys.modules[{package!r}] = None; from anyrdma._cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert (
        done.stderr
        == f"The anyrdma command needs {package}. In anyrdma's clone, run: pip install '.[cli]'\n"
    )


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ping", "--listen"),
        ("ping :7174", "Name the host"),
        ("ping 127.0.0.1:0", "Port 0"),
        ("ping 127.0.0.1:http", "port must be"),
        ("ping 127.0.0.1 --once", "needs --listen"),
        ("ping 127.0.0.1 -c 0", "--count"),
        ("ping 127.0.0.1 -S 2g", "1 GiB"),
        ("ping 127.0.0.1 --provider tcp", "'soft'"),
        ("ping -l 127.0.0.1:0 -c 1", "for the client"),
        ("doctor a:b:c", "host:port"),
    ],
)
def test_bad_usage_is_explained(line, complaint):
    result = CliRunner().invoke(app, line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_a_bad_provider_in_the_environment_is_bad_usage():
    result = CliRunner().invoke(app, "doctor", env={"ANYRDMA_PROVIDER": "tcp"})
    assert result.exit_code == 2
    assert "ANYRDMA_PROVIDER" in result.stderr


@pytest.mark.parametrize("command", ["doctor", "bench", "ping 127.0.0.1:1", "ping -l 127.0.0.1:0"])
def test_a_bad_variable_is_bad_usage(command):
    result = CliRunner().invoke(app, command, env={"ANYRDMA_TRAFFIC_CLASS": "af31"})
    assert result.exit_code == 2
    assert "ANYRDMA_TRAFFIC_CLASS is 'af31', but it must be" in result.stderr
