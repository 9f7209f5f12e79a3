"""The survey's figures as rows of Markdown tables."""

from workflows.survey.trial import Trial

STAGES = ("fit", "transform", "run", "apply")


def races(trial: Trial, figures: dict[str, float]) -> str:
    times = [_race(figures, stage) for stage in STAGES]
    peaks = [figures[key] for key in ("peak", "peer_peak") if key in figures and trial.commands]
    qualities = [figures[key] for key in ("quality", "peer_quality") if key in figures]
    return _row(
        trial.title,
        trial.input.title,
        trial.peer.name if trial.peer else "none",
        *times,
        " / ".join(f"{peak / 1e9:.2f}" for peak in peaks),
        f"{trial.measure.name} " + " / ".join(map(_quality, qualities)),
    )


def growth(trial: Trial, figures: dict[str, float]) -> str:
    return _row(
        trial.title,
        f"{figures['small']:.2f} s",
        f"{figures['large']:.2f} s",
        f"{figures['large'] / figures['small']:.1f}x",
        f"{figures['passes']:.0f}",
        f"{max(figures['small_peak'], figures['large_peak']) / 1e6:.0f} MB",
    )


def summary(trials: list[dict[str, float]]) -> str:
    """Counts every trial that has a peer, however short it is."""
    ratios = [
        [
            one[f"peer_{stage}"] / one[stage]
            for one in trials
            if {stage, f"peer_{stage}"} <= set(one)
        ]
        for stage in STAGES
    ]
    counts = {
        "Trials": [len(some) for some in ratios],
        "At 2.0x or more": [sum(round(ratio, 1) >= 2 for ratio in some) for some in ratios],
        "Slower than the peer": [sum(ratio < 1 for ratio in some) for some in ratios],
    }
    heading = [_row("", *(f"`{stage}`" for stage in STAGES)), "|---|--:|--:|--:|--:|"]
    return "\n".join(heading + [_row(name, *map(str, row)) for name, row in counts.items()])


def _race(figures: dict[str, float], stage: str) -> str:
    if stage not in figures:
        return ""
    ours, theirs = figures[stage], figures.get(f"peer_{stage}")
    if theirs is None:
        return f"{ours:.2f}"
    ratio = theirs / ours
    text = f"{ours:.2f} ({ratio:.{0 if ratio >= 10 else 1}f}x)"
    return f"**{text}**" if ratio < 1 else text


def _quality(value: float) -> str:
    return f"{value:.0e}" if 0 < abs(value) < 0.001 else f"{value:.4g}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


HEADINGS = {
    races: "| Work | Input | Peer | `fit` | `transform` | `run` | `apply` | GB | Quality |\n"
    "|---|---|---|--:|--:|--:|--:|--:|---|",
    growth: "| Step | A tenth | All | Growth | Passes | Peak memory |\n|---|--:|--:|--:|--:|--:|",
}
