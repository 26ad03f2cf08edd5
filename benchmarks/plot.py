"""Plot the recall curves that screening.py saved.

python benchmarks/plot.py curves.csv discovery.png
"""

import sys

import pandas as pd
from matplotlib.figure import Figure
from screening import BASELINE_TASKS, METHODS, TASKS

COLORS = dict(zip(METHODS, ["#0072b2", "#009e73", "#888888", "#d55e00"], strict=True))
Y_LABELS = ["share of the lowest 81 calculated", "share of the top 40 reported", "share of minima found"]


def main() -> None:
    rows = pd.read_csv(sys.argv[1], names=["task", "method", "seed", "calculations", "recall"])
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, task_name, y_label in zip(panels, BASELINE_TASKS, Y_LABELS, strict=True):
        task = TASKS[task_name]
        for method, runs in rows[rows["task"] == task_name].groupby("method", sort=False):
            # A run ends at its target recall. The line ends with the median run.
            curves = runs.pivot_table("recall", "calculations", "seed")
            curves = curves.ffill()[curves.notna().mean(axis=1) >= 0.5]
            color = COLORS[method]
            axes.plot(curves.median(axis=1), color=color, label=method)
            axes.fill_between(
                curves.index, curves.min(axis=1), curves.max(axis=1), color=color, alpha=0.15, lw=0
            )
        for recall in task.target_recalls:
            axes.axhline(recall, color="black", lw=0.6, ls=":")
        axes.set(title=task_name, xlabel="calculations", ylabel=y_label)
        axes.set(xlim=(0, task.max_calculations), ylim=(0, 1))
    panels[1].legend(loc="lower right", frameon=False)
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
