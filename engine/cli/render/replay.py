"""What `replay` found, as JSON and on a terminal."""

from bisect import bisect_left
from dataclasses import asdict

from engine.cli.render.tables import print_line, print_table
from engine.cli.render.text import Json
from engine.evaluation import replay
from engine.evaluation.intervals import fewest_states
from engine.evaluation.replay import Agreement, Candidate, EscalationPlan, Reference, TaskModel

VERSION = 1
_THRESHOLDS_SHOWN = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def report_of(
    reference: Reference,
    candidates: list[Candidate],
    prices: list[float],
    reference_price: float | None,
    unit: str,
    agreement: float,
    task: TaskModel | None,
) -> Json:
    """The report that --json prints."""
    names = [candidate.name for candidate in candidates]
    names = [f"{name} ({at})" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]
    answers = [candidate.rows for candidate in candidates]
    undecided = replay.too_few(answers[0], agreement)  # every candidate answered the same cases
    found = [] if undecided else replay.cheapest_plans(answers, prices, reference_price, agreement)
    plans = [_plan(plan, names, task) for plan in found]
    return {
        "version": VERSION,
        "reference": {"name": reference.name, "cases": len(reference.cases), "price": reference_price},
        "price_unit": unit,
        "required_agreement": agreement,
        "task": task and asdict(task),
        "too_few": undecided,
        "recommendation": plans[0] if plans else None,
        "plans": plans,
        "candidates": [
            {
                "name": name,
                "calibrated": candidate.overall.calibrated,
                "price": price,
                "overall": _agreement(candidate.overall),
                "questions": {key: _agreement(found) for key, found in candidate.questions.items()},
            }
            for name, candidate, price in zip(names, candidates, prices, strict=True)
        ],
    }


def _agreement(found: Agreement) -> Json:
    return vars(found) | {"curve": [point._asdict() for point in found.curve]}


def _plan(plan: EscalationPlan, names: list[str], task: TaskModel | None) -> Json:
    return {
        "model": None if plan.candidate is None else names[plan.candidate],
        **plan.point._asdict(),
        "threshold": None if plan.candidate is None else plan.point.threshold,
        "least_agreement": plan.least_agreement,
        "success": task and task.success(plan.point.agreement),
        "cost": plan.cost,
        "most_cost": plan.most_cost,
    }


def print_report(report: Json) -> None:
    """Print the report from `report_of` as tables and advice."""
    reference, candidates = report["reference"], report["candidates"]
    print_line(f"Agreement with {reference['name']}, on {reference['cases']:,} cases", "bold")
    for candidate in candidates:
        rows = [("overall", candidate["overall"])] if len(candidate["questions"]) > 1 else []
        print_line(f"{candidate['name']}, {_calibrated(candidate)}")
        print_table(
            ["question", "decisions", "agreement", "95% interval", "log loss", "ECE", "p50 ms", "p95 ms"],
            [_figures(name, found) for name, found in [*rows, *candidate["questions"].items()]],
        )
    print_line(
        "Agreement, and the share escalated, when answers below a threshold go to the reference", "bold"
    )
    print_table(
        ["threshold", *(candidate["name"] for candidate in candidates)],
        [[f"{t:.2f}", *(_at(c["overall"]["curve"], t) for c in candidates)] for t in _THRESHOLDS_SHOWN],
    )
    _print_plans(report)


def _calibrated(candidate: Json) -> str:
    if candidate["calibrated"]:
        return "calibrated"
    names = [name for name, found in candidate["questions"].items() if found["calibrated"]]
    return f"calibrated only for {', '.join(names)}" if names else "not calibrated"


def _figures(name: str, found: Json) -> list[str]:
    times = [
        "-" if found[key] is None else f"{1000 * found[key]:,.0f}" for key in ("latency_p50", "latency_p95")
    ]
    agreement, *losses = (f"{found[key]:.3f}" for key in ("agreement", "log_loss", "ece"))
    interval = f"{found['agreement_low']:.3f}\N{EN DASH}{found['agreement_high']:.3f}"
    return [name, f"{found['decisions']:,}", agreement, interval, *losses, *times]


def _at(curve: list[Json], threshold: float) -> str:
    at = bisect_left(curve, threshold, key=lambda point: point["threshold"])
    point = curve[at] if at < len(curve) else {"agreement": 1, "escalated": 1}
    return f"{point['agreement']:.3f} {point['escalated']:4.0%}"


def _print_plans(report: Json) -> None:
    task, best = report["task"], report["recommendation"]
    print_line(f"Cheapest ways to an agreement of {report['required_agreement']:.4g}", "bold")
    if task:
        formula = "{reference_success:g} - {penalty:.3g} * {decisions:g} * (1 - agreement)".format(**task)
        print_line(f"Task success = {formula}")
    if best:
        cost = "seconds/decision" if report["price_unit"] == "seconds" else "price/decision"
        headings = ["model", "threshold", "escalated", "agreement", "at least"]
        headings += ["success", cost, "at most"] if task else [cost, "at most"]
        print_table(headings, map(_plan_row, report["plans"]))
        print_line('"At least" and "at most" are ends of 95% intervals that take each state as one sample.')
    if report["reference"]["price"] is None:
        print_line("The reference has no price, so escalating to it was not weighed: give --reference-price.")
    print_line(_too_few(report["required_agreement"]) if report["too_few"] else _advice(best), "bold")


def _plan_row(plan: Json) -> list[str]:
    model = [plan["model"], str(plan["threshold"])] if plan["model"] else ["the reference alone", "-"]
    shares = [plan[key] for key in ("agreement", "least_agreement", "success") if plan[key] is not None]
    costs = [f"{plan[key]:.3g}" for key in ("cost", "most_cost")]
    return [*model, f"{plan['escalated']:.1%}", *(f"{share:.3f}" for share in shares), *costs]


def _too_few(agreement: float) -> str:
    if (fewest := fewest_states(agreement)) is None:
        return "No recommendation: no number of cases can show an agreement of 1. Require less."
    return (
        f"No recommendation: too few cases. Showing this agreement takes at least {fewest:,} distinct states."
    )


def _advice(best: Json | None) -> str:
    if best is None:
        return "No candidate is shown to agree enough by itself."
    if best["model"] is None:
        return "Recommended: keep the reference. No candidate is shown to agree enough at a lower cost."
    if not best["threshold"]:
        return f"Recommended: {best['model']}, with no escalation."
    return f"Recommended: {best['model']}, escalating below a top probability of {best['threshold']}."
