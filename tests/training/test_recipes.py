import pytest
import torch
from torch import nn

import squall
from squall.training.objectives import OBJECTIVES
from squall.training.optimizers import decay_groups, learning_rate, make_optimizer
from squall.training.recipe import names, parse_overrides, read_recipe


def test_the_built_in_recipes_differ_cover_every_objective_and_have_short_forms():
    recipes = [read_recipe(name) for name in names()]
    assert len({recipe.model_dump_json() for recipe in recipes}) == len({r.about for r in recipes}) == len(recipes)
    assert {recipe.objective for recipe in recipes} == set(OBJECTIVES)
    for name, recipe in zip(names(), recipes, strict=True):
        assert read_recipe(f"{name}-short").epochs <= recipe.epochs / 3


def test_the_papers_settings_survive_the_chain_of_files():
    small, wide = read_recipe("cni-w-resnet20"), read_recipe("cni-w-wrn28-4-cifar100")
    assert (small.net, small.objective, small.rank, small.steps, small.epochs) == ("resnet20", "half", 5, 7, 400)
    assert (small.eps, small.stride, small.drops) == (8 / 255, 2 / 255, (0.5, 0.75))
    assert (wide.optimizer, wide.steps, wide.epochs, wide.factor_decay) == ("ranger", 10, 100, 3e-3)


def test_a_file_extends_a_file_beside_it_and_overrides_win(tmp_path):
    (tmp_path / "base.toml").write_text('\ufeffextends = "cni-w-resnet20-short"\r\nrank = 2\r\nlr = 1', "utf-8")
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\nrank = 3\neps = "4/255"')
    recipe = read_recipe(tmp_path / "mine.toml", **parse_overrides(["lr=1e-2", "barrage=[1, 3]", "net=timm:x"]))
    assert (recipe.epochs, recipe.rank, recipe.eps, recipe.lr) == (30, 3, 4 / 255, 0.01)
    assert (recipe.barrage, recipe.net) == ((1, 3), "timm:x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", r"'epoch' is unknown \(did you mean epochs"),
        ("", "is empty"),
        ("epochs = 2.5", "epochs=2.5"),
        ("epochs = true", "epochs=True"),
        ("lr = nan", "lr=nan"),
        ("drops = [200, 300]", "drops=200 .* less than 1"),
        ('eps = "8/0"', "a fraction such as"),
        ('objective = "madry"', "objective='madry' .* 'trades'"),
        ('objective = "advrt"', "set barrage or noise"),
        ("eps = 8/255", "not valid TOML.* line 1"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "cni-resnet20"', "did you mean cni-"),
        ("[short]\nepochs = 1", "only built-in"),
    ],
)
def test_a_faulty_recipe_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(squall.InputError, match=message):
        read_recipe(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("drops", [1, 1, 0.1, 0.01]), ("triangle", [0, 1, 5 / 6, 0]), ("cosine", [1, 0.6545085, 0.5, 0])],
)
def test_schedules(schedule, rates):
    recipe = read_recipe(schedule=schedule, lr=1)
    assert [learning_rate(recipe, progress) for progress in (0, 0.4, 0.5, 1)] == pytest.approx(rates)


def test_the_diagonal_has_no_decay_and_v_has_more():
    noisy = squall.inject_noise(nn.Linear(2, 2))
    groups = decay_groups(noisy, read_recipe("cni-w-wrn28-4"))
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    (noise,) = noisy.noises().values()
    assert [decay[p] for p in (noisy.net.weight, noise.diagonal, noise.factor)] == pytest.approx([1e-4, 0, 1.1e-3])


def test_ranger_is_rectified_adam_with_lookahead():
    layer = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(layer.weight, 2.0)
    optimizer = make_optimizer(layer, read_recipe(optimizer="ranger", lr=0.1, weight_decay=0.01))
    weight, slow, mean, square, limit = 2.0, 2.0, 0.0, 0.0, 2 / 0.001 - 1
    for step in range(1, 21):
        layer.weight.grad = torch.sin(layer.weight.detach())
        gradient = layer.weight.grad.item()
        optimizer.step()
        mean, square = 0.95 * mean + 0.05 * gradient, 0.999 * square + 0.001 * gradient**2
        rho = limit - 2 * step * 0.999**step / (1 - 0.999**step)
        rectifier = (1 - 0.999**step) * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        scale = rectifier**0.5 / (square**0.5 + 1e-5) if rho > 5 else 1
        weight = weight * (1 - 0.1 * 0.01) - 0.1 * scale * mean / (1 - 0.95**step)
        if step % 6 == 0:  # timm's slow weights start at the first meeting, not before it
            weight = slow = weight if step == 6 else (slow + weight) / 2
        assert layer.weight.item() == pytest.approx(weight)
