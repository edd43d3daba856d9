import json
from pathlib import Path

import pytest
from PIL import Image

from ioukit.cli.main import main


@pytest.fixture
def write_files(tmp_path, monkeypatch, eager):
    """Writes files by path in a temporary working directory: text, bytes, JSON data, or for None a 64 x 48 image."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, content in files.items():
            (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("RGB", (64, 48)).save(path)
            else:
                text = content if isinstance(content, str | bytes) else json.dumps(content)
                path.write_bytes(text.encode() if isinstance(text, str) else text)

    return write


@pytest.fixture
def run_command(capsys):
    """Runs a command line with `--json`, and returns its output."""

    def run(command):
        capsys.readouterr()
        main([*command.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    return run
