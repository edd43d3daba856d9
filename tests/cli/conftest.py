import json

import pytest

from ioukit.cli.main import main
from testing.fixtures.annotation_files import save_annotations


@pytest.fixture
def evaluate(capsys, tmp_path, monkeypatch, eager):
    """Saves ground truth and detections in a temporary working directory, and returns the JSON of `ioukit eval`."""
    monkeypatch.chdir(tmp_path)

    def run_command(ground_truth, detections, *options):
        paths = save_annotations("labels", ground_truth), save_annotations("detections", detections)
        capsys.readouterr()
        main(["eval", *paths, "--json", *options])
        return json.loads(capsys.readouterr().out)

    return run_command
