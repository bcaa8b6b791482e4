"""`squall audit`, `sweep` and `gradients`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from squall.cli import display
from squall.cli import options as o
from squall.core.errors import InputError

if TYPE_CHECKING:
    import torch

GATE_FAILED = 1


def audit_arguments(context: typer.Context, device: "torch.device") -> dict[str, Any]:
    """What `squall.audit` takes, from the command's options."""
    given = context.params
    threat = o.threat_of(given["norm"], given["eps"])
    second = given["source"] and o.classifier_of(given["source"], {"seed": given["seed"]}, device).module
    attacks = [o.attack_of(text, second) for text in given["attack"] or ()]
    classifier = o.classifier_of(given["model"], given, device)
    images = o.images_of(given, classifier)
    if not given.get("as_json"):
        display.print_preparation(classifier)
    # Of the whole set, since a sample may miss a class.
    present = {*images.labels.tolist(), *([] if images.targets is None else images.targets.tolist())}
    return {
        "model": classifier.module,
        "images": images.sample(given["limit"], given["seed"]),
        "restrict": given["restrict"] and sorted(present),
        "threat": threat,
        "attack": attacks,
        "targets": given["targeted"],
        "reject": o.class_of(given["reject"], images.classes),
        "check": not given["no_checks"],
        "source": second or None,
        "about": {
            "model": given["model"] + (f" with {Path(given['weights']).name}" if given["weights"] else ""),
            "data": given["data"],
            "command": o.command_line(context),
        },
        **{name: given[name] for name in ("effort", "seed", "out")},
    }


def audit(
    context: typer.Context,
    model: o.Model,
    data: o.Data,
    eps: o.Eps,
    out: o.Out,
    norm: o.Norm = "linf",
    limit: o.Limit = None,
    effort: o.Effort = "standard",
    seed: o.Seed = 0,
    device: o.Device = None,
    batch_size: Annotated[int | None, typer.Option(help="Images at a time; by default it follows their size.")] = None,
    png: Annotated[bool, typer.Option("--png", help="Save the adversarial images as PNG, and score those.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    fail_under: Annotated[
        str | None, typer.Option(help="Exit with status 1 if robust accuracy is below this, as in 0.4, or not trusted.")
    ] = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    net: o.Net = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    barrage: o.Depth = None,
    gradient: o.Gradient = None,
    ensemble: o.Members = None,
    combine: o.Combine = "softmax",
    attack: o.Attacks = None,
    source: o.Source = None,
    targeted: o.Targeted = False,
    reject: o.Reject = None,
    restrict: o.Restrict = False,
    no_checks: o.NoChecks = False,
    candidates: Annotated[
        Path | None,
        typer.Option(
            help="Your own adversarial images, which compete too: .safetensors, .npy or .npz.", rich_help_panel=o.ATTACK
        ),
    ] = None,
    no_repair: Annotated[
        bool, typer.Option("--no-repair", help="Use the model's own gradient only.", rich_help_panel=o.ATTACK)
    ] = False,
) -> None:
    """Measure a classifier's accuracy under attack, and write a report."""
    floor = None if fail_under is None else o.number(fail_under, "--fail-under")
    if floor is not None and not 0 <= floor <= 1:
        raise InputError(f"--fail-under {fail_under} is not an accuracy in [0, 1]; did you mean {floor / 100:g}?")

    import squall
    from squall.runtime.processes import process_group

    with process_group(device) as group:
        arguments = audit_arguments(context, group.device)
        result = squall.audit(
            **arguments,
            candidates=candidates,
            repair=not no_repair,
            png=png,
            batch_size=batch_size,
            group=group,
        )
    if not group.is_main:
        return
    if as_json:
        print(json.dumps(result.to_json(), indent=1))
    else:
        display.print_result(result)
        display.print_place("Report", out / "report.html")
    if floor is not None and (result.robust.value < floor or not result.trusted):
        reason = f"{result.robust.value:.1%} is under {floor:.1%}" if result.trusted else "the result is not trusted"
        typer.echo(f"squall: the gate failed: {reason}", err=True)
        raise typer.Exit(GATE_FAILED)


def sweep(
    context: typer.Context,
    model: o.Model,
    data: o.Data,
    over: Annotated[str, typer.Option(help="eps, steps, draws, k or members.")],
    values: Annotated[str, typer.Option(help="The values to try, as in 2/255,4/255,8/255.")],
    out: o.Out,
    eps: o.Eps = "8/255",
    norm: o.Norm = "linf",
    limit: o.Limit = None,
    effort: o.Effort = "standard",
    seed: o.Seed = 0,
    device: o.Device = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    net: o.Net = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    barrage: o.Depth = None,
    gradient: o.Gradient = None,
    ensemble: o.Members = None,
    combine: o.Combine = "softmax",
    attack: o.Attacks = None,
    source: o.Source = None,
    targeted: o.Targeted = False,
    reject: o.Reject = None,
    restrict: o.Restrict = False,
    no_checks: o.NoChecks = False,
) -> None:
    """Audit at several values of one setting, and plot the accuracies."""
    import squall
    from squall.runtime.processes import process_group

    if attack and len(attack) > 1:
        raise InputError("a sweep takes one --attack; run a sweep for each")
    with process_group(device) as group:
        arguments = audit_arguments(context, group.device)
        arguments["attack"] = next(iter(arguments["attack"]), None)
        found = squall.sweep(**arguments, over=over, values=o.numbers(values, "--values"), group=group)
    if not group.is_main:
        return
    display.print_results(over, {str(r.threat if over == "eps" else value): r for value, r in found.results.items()})
    display.print_place("Plot", out / "plot.png")


def gradients(
    context: typer.Context,
    model: o.Model,
    data: o.Data,
    eps: o.Eps,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    steps: Annotated[int, typer.Option(help="Steps of PGD.")] = 40,
    draws: Annotated[int, typer.Option(help="Draws a step.")] = 40,
    norm: o.Norm = "linf",
    limit: o.Limit = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    net: o.Net = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    barrage: o.Depth = None,
    gradient: o.Gradient = None,
) -> None:
    """Measure the norms of the attack's gradients, and the cosines between successive ones."""
    from rich.table import Table

    import squall
    from squall.runtime.processes import pick_device

    threat, classifier = o.threat_of(norm, eps), o.classifier_of(model, context.params, pick_device(device))
    images = o.images_of(context.params, classifier).sample(limit, seed)
    found = squall.gradient_statistics(classifier.module, images, threat=threat, steps=steps, draws=draws, seed=seed)
    summary = found.summary()
    table = Table("", *summary["norm"], box=None, pad_edge=False)
    for name, figures in summary.items():
        table.add_row(name, *(f"{value:.3g}" for value in figures.values()))
    display.console().print(table)
    found.save(out)
    display.print_place("Curves", out)
