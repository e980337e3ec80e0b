"""`report.html`: one self-contained page about a run, or about several side by side.

Its charts are inline SVG from Matplotlib, so it needs no script and no connection.
"""

import hashlib
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rn50 import files
from rn50.config import Config, row_keys, settings
from rn50.reporting import history, html
from rn50.reporting.history import AXES, History
from rn50.run_folder.metrics import Evaluations, describe_test
from rn50.text import count_of

_CLOSE_UP, _MARGIN = "Top-1, close up", 0.005
# Each chart's title, the format of its values, and its lines: a name, a kind of row and a key.
_CHARTS = (
    ("Loss", ".4g", (("training", "train", "loss"), ("validation", "eval", "loss"))),
    (
        "Validation accuracy",
        ".1%",
        (("top-1", "eval", "top1"), ("top-5", "eval", "top5"), ("EMA top-1", "eval", "ema_top1")),
    ),
    (_CLOSE_UP, ".1%", (("top-1", "eval", "top1"), ("EMA top-1", "eval", "ema_top1"))),
    ("Learning rate", ".3g", (("learning rate", "train", "learning_rate"),)),
    ("Gradient norm", ".3g", (("gradient norm", "train", "grad_norm"),)),
    ("Throughput", ",.6g", (("images a second", "train", "images_per_second"),)),
)
COLOURS = ("#2f7ed8", "#e8802a", "#1f9e77", "#c45ba8", "#8a8f98", "#d64545", "#a98f00", "#7d62d9")
DASHES = ("solid", "dashed", "dotted")  # Matplotlib and CSS call them alike.
_MOST_POINTS = 500
_MOST_DOTS = 100
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which the page's style colours.
    "font.size": 11,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#8a8f9855",  # It suits a light page and a dark one.
    "lines.markersize": 4,
    "xtick.bottom": False,
    "ytick.left": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}
_SEAL = b"\n<!-- sha256: "
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def render(histories: Sequence[History], axis: str = "step") -> str:
    """The page about those runs, with its charts over one of the `AXES`."""
    runs = history.named(histories)
    page = html.render(
        "report.html",
        format_version=files.FORMAT_VERSIONS[files.REPORT],
        runs=runs,
        defaults=settings.to_dict(Config()),
        configs={name: run.config for name, run in runs.items()},
        differing=history.differing(runs),
        groups=[(own, _charts(own, axis)) for own in history.comparable(runs)],
        describe_test=describe_test,
        colour=_colour,
        best_top1=_best_top1,
        endings=_endings,
    )
    return page + _seal(page.encode()).decode()


def is_edited(content: bytes) -> bool:
    """Whether a file is not as `render` made it. An earlier release's page cannot tell."""
    page, found, _ = content.rpartition(_SEAL)
    if not found:
        return bool(content) and b'<meta name="format_version"' not in content
    return content != page + _seal(page)


def _seal(page: bytes) -> bytes:
    return _SEAL + hashlib.sha256(page).hexdigest().encode() + b" -->\n"


class Line(NamedTuple):
    """One curve of a chart. `points` are (x, y) pairs, and there is at least one."""

    name: str
    points: Sequence[tuple[float, float]]
    colour: str
    dash: str = DASHES[0]


def svg(
    lines: Sequence[Line],
    value_format: str,
    label: str = "step",
    limits: tuple[float, float] | None = None,
) -> str:
    """An `<svg>` element of those lines, cut off at any `limits`. The page gives their names."""
    with matplotlib.style.context(["default", _STYLE]):  # Not the user's own `matplotlibrc`.
        figure = Figure(figsize=(6.7, 3.6))
        axes = figure.add_axes((0.13, 0.15, 0.83, 0.81), xlabel=label)
        for number, line in enumerate(lines):
            steps, values = _thinned(np.array(line.points))
            marker = "o" if len(steps) <= _MOST_DOTS else ""
            (drawn,) = axes.plot(steps, values, color=line.colour, linestyle=line.dash)
            drawn.set(marker=marker, gid=f"line-{number}", clip_on=bool(limits))
        axes.set(xlim=(0, None), ylim=limits or (min(0, axes.dataLim.ymin), None))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=label == "step"))
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.yaxis.set_major_formatter(f"{{x:{value_format}}}")
        figure.savefig(file := io.StringIO(), format="svg", transparent=True, metadata=_NO_METADATA)
    return "<svg" + file.getvalue().partition("<svg")[2]


def _charts(runs: dict[str, History], axis: str) -> Iterator[tuple[str, list[Line], str]]:
    """Each chart's title, lines and SVG. Colours tell the lines of one run apart, or the runs."""
    names = dict.fromkeys(name for run in runs.values() for row in run.rows for name in row)
    own = [
        (name, ".4g", (("training", "train", name), ("validation", "eval", name)))
        for name in names
        if not row_keys.is_taken(name) or name == row_keys.MEAN_AP
    ]
    for title, value_format, kinds in (*_CHARTS, *own):
        lines = []
        for number, (name, run) in enumerate(runs.items()):
            for style, (what, kind, key) in enumerate(kinds):
                if not run.shows(key) or not (points := run.series(kind, key, axis)):
                    continue
                if len(runs) == 1:
                    lines.append(Line(what, points, _colour(style)))
                else:
                    label = f"{name} {what}" if len(kinds) > 1 else name
                    lines.append(Line(label, points, _colour(number), DASHES[style]))
        limits = _near_the_best(lines) if lines and title == _CLOSE_UP else None
        yield title, lines, svg(lines, value_format, AXES[axis], limits) if lines else ""


def _near_the_best(lines: list[Line]) -> tuple[float, float]:
    """Limits that hold each line's highest point, and little else."""
    bests = [max(value for _, value in line.points) for line in lines]
    return max(0, min(bests) - 4 * _MARGIN), min(1, max(bests) + _MARGIN)


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _best_top1(run: History) -> str:
    bests = {
        kind: Evaluations(run.rows, since=run.since).best(ema=bool(kind)) for kind in ("", "EMA ")
    }
    found = (f"{kind}{best[1]:.2%} at step {best[0]:,}" for kind, best in bests.items() if best)
    counts = [row["count"] for row in run.rows if "count" in row and row["step"] > run.since]
    images = f", on {count_of(counts[-1], 'image')}" if counts else ""
    return "; ".join(found) + images or "none yet"


def _endings(run: History) -> list[str]:
    """How each start ended. It is the next start that records that."""
    endings = []
    for start in [*run.starts[1:], {"previous_status": run.status}]:
        state = (status := start["previous_status"]).get("state", "unknown")
        if state == "running" and status is not run.status:
            state = "killed, with no time to say why"
        if losses := start.get("lost"):
            state, status = "interrupted", {"cause": " ".join(loss["summary"] for loss in losses)}
        endings.append(f"{state}: {status['cause']}" if status.get("cause") else state)
    return endings


def _thinned(points: np.ndarray) -> tuple[list[float], list[float]]:
    """The steps and values to draw. A long series is drawn from the means of its stretches."""
    stretches = np.array_split(points, min(len(points), _MOST_POINTS))
    return [part[-1, 0] for part in stretches], [part[:, 1].mean() for part in stretches]
