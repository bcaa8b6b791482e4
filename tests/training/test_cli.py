import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from squall import InputError
from squall.cli.train import train
from squall.runtime import files
from squall.training.recipe import names


def squall_train(*words):
    app = typer.Typer()
    app.command()(train)
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


def test_without_a_recipe_it_lists_them():
    assert set(names()) <= set(squall_train().split())


def test_it_trains_with_overrides_and_the_same_command_again_has_nothing_left_to_do(few, tmp_path, no_curves):
    np.savez(tmp_path / "digits.npz", images=few[0].numpy(), labels=few[1].numpy())
    out = tmp_path / "run"
    command = ["cni-w-resnet20", "--data", tmp_path / "digits.npz", "--epochs", 2, "--limit", 48, "--out", out]
    command += ["--set", "net=resnet8", "--set", "eps=4/255"]
    output, log = squall_train(*command), (out / "metrics.jsonl").read_text()
    assert "Epoch 2/2" in output and "Kept epoch 2" in output
    config = files.read_json(out / "config.json")
    assert config["recipe"]["eps"] == 4 / 255 and config["images"] == {"training": 48, "validation": 2}
    assert squall_train(*command) == output and (out / "metrics.jsonl").read_text() == log


@pytest.mark.parametrize(("words", "message"), [((), "needs --data and --out"), (("--set", "rank"), "key=value")])
def test_mistakes(words, message):
    with pytest.raises(InputError, match=message):
        squall_train("cni-w-resnet20", *words)
