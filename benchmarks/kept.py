"""The trained models that the project keeps, so that nobody has to train them again."""

import shutil
from pathlib import Path

from squall.runtime import files
from squall.training.state import METRICS

WEIGHTS = Path(__file__).parent / "weights"


def copy_model(source: Path, target: Path) -> None:
    """The checkpoint and its metrics, with the name of any start in place of that run's path."""
    config = files.read_json(source / files.CONFIG)
    config["recipe"]["net"] = Path(config["recipe"]["net"]).name
    files.write_json(target / files.CONFIG, config)
    for name in (files.WEIGHTS, METRICS):
        shutil.copyfile(source / name, target / name)
