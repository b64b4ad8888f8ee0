"""``anyrdma run``, beside plain ``python``."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from click.testing import CliRunner

import anyrdma
from anyrdma._cli.app import app

PACKAGES = str(Path(anyrdma.__file__).parent.parent)
LAUNCHER = ["-m", "anyrdma", "run", "--ports", "1024-65535", "--provider", "soft"]

ASK = """
import asyncio, multiprocessing, subprocess, sys, threading

async def main():
    async def hang_up(reader, writer):
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        print(writer.get_extra_info("rdma_provider"), flush=True)
        await reader.read()
        writer.close()
        await writer.wait_closed()

async def start_a_process():
    print(await (await asyncio.create_subprocess_exec("true")).wait())

def run():
    asyncio.run(main())

def on(loop):
    loop.run_until_complete(main())
    loop.close()

def in_child(method):
    child = multiprocessing.get_context(method).Process(target=run)
    child.start()
    child.join()
"""
WAYS = [
    "run()",
    "with asyncio.Runner() as runner: runner.run(main())",
    "with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner: runner.run(main())",
    "on(asyncio.new_event_loop())",
    "import selectors; on(asyncio.SelectorEventLoop(selectors.PollSelector()))",
    "import anyio; anyio.run(main)",
    "thread = threading.Thread(target=run); thread.start(); thread.join()",
    "import uvloop; uvloop.run(main())",
    "on(uvloop.new_event_loop())",
    "anyio.run(main, backend_options={'use_uvloop': True})",
    "in_child('spawn')",
    "subprocess.run([sys.executable, '-c', 'import app; app.run()'], check=True)",
]
REPORT = """
import os, signal, sys
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
print(sys.modules["__main__"].__dict__ is globals(), sys.flags, sys.warnoptions, input())
print([signal.getsignal(number) for number in range(1, 32)], os.listdir("/proc/self/fd"))
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Give a function that runs Python in a scratch folder, and returns all that came of it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PACKAGES)
    monkeypatch.delenv("ANYRDMA_PORTS", raising=False)

    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, input="typed\n", capture_output=True, text=True, timeout=50)
        return done.returncode, done.stdout, done.stderr

    return run


def write_app(*statements):
    body = "".join(f"\n    {statement}" for statement in statements)
    Path("app.py").write_text(f"{ASK}\nif __name__ == '__main__':{body}\n")


def test_every_way_to_get_a_loop_gets_ours_without_a_warning(python, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    write_app(*WAYS)
    assert python(*LAUNCHER, "app.py") == (0, "soft\n" * len(WAYS), "")


@pytest.mark.parametrize(
    "statement",
    [
        "on(asyncio.get_event_loop())",
        "asyncio.set_event_loop_policy(asyncio.DefaultEventLoopPolicy()); run()",
        "import uvloop; uvloop.install(); run()",
        "import uvloop; uvloop.install(); asyncio.run(start_a_process())",
        "in_child('fork')",
    ],
)
def test_older_ways_get_ours_and_only_pythons_own_complaints(python, statement):
    write_app(statement)
    status, output, errors = python("app.py")
    assert python(*LAUNCHER, "app.py") == (status, output.replace("None", "soft"), errors)


def test_ports_come_from_options_or_the_variable_and_others_stay_on_tcp(python, monkeypatch):
    write_app("run()", "import os; print(os.environ['ANYRDMA_PORTS'])")
    monkeypatch.setenv("ANYRDMA_PORTS", "1024-65535")
    assert python(*LAUNCHER[:3], "app.py") == (0, "soft\n1024-65535\n", "")
    assert python(*LAUNCHER[:3], "--port=80", "-p", "443", "app.py") == (0, "None\n80, 443\n", "")


@pytest.mark.parametrize(
    "line",
    [
        "folder/report.py --ports 1 -h -- --provider x -m y",
        "-m folder.report --help --ports",
        "-mfolder.report -p 1",
        "folder",
    ],
)
def test_a_program_sees_what_it_would_under_python(python, line):
    Path("folder").mkdir()
    for name in "report", "__main__":
        Path(f"folder/{name}.py").write_text(REPORT)
    expected = python("-Werror", "-B", *line.split(), "", "a b")
    assert expected[0] == 0
    assert python("-Werror", "-Bm", *LAUNCHER[1:], *line.split(), "", "a b") == expected


@pytest.mark.parametrize(
    "code", ["exit(7)", "exit('why')", "1 / 0", "def (", "raise KeyboardInterrupt"]
)
def test_a_program_ends_as_it_would_under_python(python, code):
    Path("app.py").write_text(code)
    assert python(*LAUNCHER, "--", "app.py") == python("app.py")


@pytest.mark.parametrize(("number", "status"), [("SIGINT", -2), ("SIGTERM", -15), ("SIGHUP", 5)])
def test_signals_reach_the_program(python, start_command, number, status):
    Path("app.py").write_text(
        "import asyncio, signal, sys\n"
        "async def main():\n"
        "    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, sys.exit, 5)\n"
        "    async with await asyncio.start_server(print, '127.0.0.1', 0) as server:\n"
        "        print('ready', flush=True)\n"
        "        await server.serve_forever()\n"
        "asyncio.run(main())\n"
    )
    process = start_command(*LAUNCHER[2:], "app.py")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(getattr(signal, number))
    assert process.wait(30) == status


def test_another_sitecustomize_still_runs(python, monkeypatch, tmp_path):
    Path("site_folder").mkdir()
    Path("site_folder/sitecustomize.py").write_text("mark = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([PACKAGES, str(tmp_path / "site_folder")]))
    write_app("run()", "print(sys.modules['sitecustomize'].mark)")
    assert python(*LAUNCHER, "app.py") == (0, "soft\ntheirs\n", "")


def test_a_loop_that_another_sitecustomize_makes_is_ours(python, monkeypatch):
    Path("site_folder").mkdir()
    Path("site_folder/sitecustomize.py").write_text("import uvloop; loop = uvloop.new_event_loop()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([PACKAGES, "site_folder"]))
    write_app("on(sys.modules['sitecustomize'].loop)")
    assert python(*LAUNCHER, "app.py") == (0, "soft\n", "")


def test_nothing_is_imported_ahead_of_the_program(python):
    Path("uvloop.py").write_text("print('its own')")
    code = "import sys; print(sorted({*sys.modules} - {'sitecustomize'})); import uvloop"
    expected = python("-c", code)
    assert expected[1].endswith("its own\n")
    assert python(*LAUNCHER, "-c", code) == expected


def test_a_program_may_look_for_uvloop_and_clear_its_environment(python):
    write_app(
        "import importlib.util, os; assert importlib.util.find_spec('uvloop')",
        "os.environ.clear()",
        "import uvloop; uvloop.run(main())",
    )
    assert python(*LAUNCHER, "app.py") == (0, "soft\n", "")


def test_options_that_would_hide_our_loop_are_dropped_alone(python):
    write_app("run()", "print(sys.flags.optimize, sys.flags.no_user_site, sys.warnoptions)")
    start = f"import sys; sys.path.insert(0, {PACKAGES!r}); from anyrdma._cli import main; main()"
    done = python("-OEs", "-Wignore::ImportWarning", "-c", start, *LAUNCHER[2:], "app.py")
    assert done == (0, "soft\n1 1 ['ignore::ImportWarning']\n", "")


def test_a_python_without_anyrdma_says_that_it_stays_on_tcp(python):
    write_app("sys.modules['anyrdma'] = None", "run()")
    status, output, errors = python(*LAUNCHER, "app.py")
    assert (status, output) == (0, "None\n")
    assert "stays on TCP" in errors


@pytest.mark.parametrize("loop", ["auto", "asyncio"])
def test_uvicorn_needs_no_option(python, start_command, loop):
    Path("web.py").write_text(
        "async def app(scope, receive, send):\n"
        "    await send({'type': 'http.response.start', 'status': 200})\n"
        "    await send({'type': 'http.response.body', 'body': b'hello'})\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = f"-m uvicorn web:app --host 127.0.0.1 --port {port} --lifespan off --loop {loop}"
    process = start_command("run", "--ports", str(port), "--provider", "soft", *line.split())
    assert any("running on" in each for each in process.stderr)

    async def get():
        async with anyrdma.connect("127.0.0.1", port, provider="soft") as stream:
            await stream.send(b"GET / HTTP/1.0\r\n\r\n")
            return b"".join([chunk async for chunk in stream])

    assert b"hello" in anyio.run(get)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("app.py", "List the ports"),
        ("app.py --ports 8000", "before the program"),
        ("--ports '' app.py", "List the ports"),
        ("--ports", "requires an argument"),
        ("--ports app.py", "--ports is 'app.py', but 'app.py' is no port number"),
        ("--ports 8,080 app.py", "one number or two"),
        ("--ports localhost:8000 app.py", "list ports alone"),
        ("--ports 80000 app.py", "from 1 to 65535"),
        ("--ports 8000", "Name a script"),
        ("--ports 8000 -m", "Name a script"),
        ("--ports 8000 8001 app.py", "without spaces"),
        ("--ports 8000, 8001 app.py", "without spaces"),
        ("--ports 8000 python3 app.py", "Leave it out"),
        ("--ports 8000 uvicorn app:app", "-m uvicorn"),
        ("--ports 8000 ap.py", "There is no file 'ap.py'.\n"),
        ("--ports 8000 --provider tcp app.py", "'soft'"),
        ("-u --ports 8000 app.py", "python -u -m anyrdma run"),
        ("--ports 8000 -- -I app.py", "Python's own options go first"),
        ("--prots 8000 app.py", "--ports"),
    ],
)
def test_bad_usage_is_explained(python, monkeypatch, line, complaint):
    Path("app.py").touch()
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the program was started"))
    result = CliRunner().invoke(app, f"run {line}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr
