"""The measured rows as Markdown tables and as a chart."""

import pandas as pd
from matplotlib.ticker import NullLocator

from benchmarks.measure import markdown_table
from benchmarks.wide.job import OWN_REFERENCE, SIZES
from pytsm.plot import style

CHARTED = (
    "nn.GRUD with_backward",
    "nn.GRUD on SparseValues with_backward",
    "nn.TimeAwareAttention with_backward",
    "Classifier fit",
    "Classifier predict",
    "Classifier, a label a step fit",
    "Summarizer each_step",
    "HammingIndex search",
    "HammingIndex add",
    "GAINImputer on a table fit",
    "GAINImputer on a table transform",
    "Retriever search",
    "read_panel from long CSV",
    "read_table",
)


def _number(value, digits=2):
    return f"{float(f'{value:.{digits}g}'):,f}".rstrip("0").rstrip(".")


def _ratio(ratio):
    if pd.isna(ratio):
        return ""
    return f"**{_number(ratio)}x**" if round(ratio, 2) < 1 else f"{_number(ratio)}x"


def _time(row):
    if row is None:
        return ""
    time = _number(1e3 * row["seconds"])
    return time if pd.isna(row["ratio"]) else f"{time} ({_ratio(row['ratio'])})"


def _megabytes(row):
    return f"{max(row['peak'], 0) / 1e6:,.0f}"


def _peers(rows):
    return ", ".join(sorted(set(rows["peer"]) - {""}))


def markdown(table):
    sized, awkward = table[table["size"] != "awkward"], table[table["size"] == "awkward"]
    beside_peer, beside_reference, shapes = [], [], {}
    for call, rows in sized.groupby("call", sort=False):
        at = {row["size"]: row for _, row in rows.iterrows()}
        figures = {size: _time(at.get(size)) for size in SIZES}
        figures["MB"] = " / ".join(_megabytes(at[size]) for size in SIZES[1:] if size in at)
        if _peers(rows) == OWN_REFERENCE:
            beside_reference.append({"call": call} | figures)
        else:
            beside_peer.append({"call": call, "peer": _peers(rows)} | figures)
        if all(size in at for size in SIZES):
            sizes = (rows["axes"].iloc[0], *(at[size]["shape"] for size in SIZES))
            shapes.setdefault(sizes, {})[rows["title"].iloc[0]] = None
    odd = [
        {"call": row["call"], "shape": row["shape"], "peer": row["peer"], "time": _time(row)}
        for _, row in awkward.iterrows()
    ]
    inputs = [
        dict(zip(("of", "numbers", *SIZES), ("; ".join(titles), *sizes), strict=True))
        for sizes, titles in shapes.items()
    ]
    parts = {
        "Beside a peer": beside_peer,
        "Beside pytsm's own reference": beside_reference,
        "The three sizes": inputs,
        "Awkward shapes": odd,
    }
    return "\n".join(f"## {title}\n\n{markdown_table(rows)}\n" for title, rows in parts.items())


def chart(table):
    rows = table[table["size"].isin(SIZES) & (table["peer"] != OWN_REFERENCE)]
    ratios = rows.pivot(index="call", columns="size", values="ratio").reindex(CHARTED).dropna()
    usual = rows[rows["size"] == "usual"].set_index("call")
    labels = [f"{call}  ({usual['peer'][call]})" for call in ratios.index]
    figure, ax = style.axes(size=(8.5, 1.2 + 0.26 * len(labels)))
    ax.axvline(1, color=style.GREY, linewidth=1)
    if len(labels):
        colors = [style.BLUE if ratio >= 1 else style.RED for ratio in ratios["usual"]]
        ax.barh(labels, ratios["usual"] - 1, 0.62, left=1, color=colors, label="usual size")
        ax.plot(ratios["tiny"], labels, "o", color="black", mfc="white", ms=4.5, label="tiny")
        ax.plot(ratios["tenfold"], labels, "D", color="black", ms=3.5, label="ten times usual")
    ax.set_xscale("log")
    ticks = [0.01, 0.03, 0.1, 0.3, 1, 2, 5, 10, 20, 50]
    ax.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xlabel("pytsm's speed over that of the fastest peer, in brackets")
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.grid(axis="x", color=style.GREY, alpha=0.2)
    ax.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    return figure
