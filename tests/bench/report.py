"""The results as Markdown tables and as a chart."""

import math
from html import escape

from .contest import CPU, OURS


def short(value: float) -> str:
    """Three significant digits."""
    if abs(value) < 0.001:
        return "0"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{min(max(digits, 0), 3)}f}"


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


def path_of(contest: dict) -> str:
    """Our traffic on TCP, as a share of TCP's own."""
    share = contest["share_on_tcp"]
    return "" if share is None else f"{share:.0%}{': NO LANE' if contest['lacks_lanes'] else ''}"


def contest_rows(contest: dict, costs: list[str]) -> list[list[str]]:
    rows: list[list[str]] = []
    for name, result in contest["contenders"].items():
        is_baseline = not rows
        ratio = "" if name == OURS else f"{short(contest['ratios'][name])}x"
        if is_baseline and contest["target"]:
            met = contest["ratios"][name] >= contest["target"]
            ratio += f" ({'meets' if met else 'MISSES'} {contest['target']:g}x)"
        figures = "".join(f", {key} {short(value)}" for key, value in result["figures"].items())
        spent = result["per_operation"]
        rows.append(
            [contest["title"] if is_baseline else "", name]
            + [f"{short(result['median'])} {contest['unit']}{figures}", f"{result['spread']:.0%}"]
            + [ratio, path_of(contest) if name == OURS else ""]
            + [*(short(spent[cost]) if cost in spent else "" for cost in costs)]
        )
    return rows


def cost_rows(contests: list[dict]) -> list[list[str]]:
    """CPU and round trip side by side, for the work whose rate is given and not measured."""
    names = list(dict.fromkeys(name for contest in contests for name in contest["contenders"]))
    peers = [name for name in names if name != OURS]
    rows = [["CPU, round trip", *(f"{n}, µs" for n in names), *(f"Ours over {p}" for p in peers)]]
    rows[0] += ["Target", "On TCP", "Spread"]
    for contest in contests:
        results = contest["contenders"]
        spent = {
            name: f"{short(result['per_operation'][CPU])}, {short(result['median'])}"
            for name, result in results.items()
        }
        shares = {p: (contest["cpu_ratios"][p], 1 / r) for p, r in contest["ratios"].items()}
        limits = (contest["cpu_target"], 1 / contest["target"])
        met = all(share <= limit for share, limit in zip(shares[peers[0]], limits, strict=True))
        rows.append(
            [contest["title"], *(spent.get(name, "") for name in names)]
            + [", ".join(f"{share:.2f}" for share in shares.get(peer, ())) for peer in peers]
            + [f"{'meets' if met else 'MISSES'} {limits[0]:g}, {limits[1]:g}", path_of(contest)]
            + [", ".join(f"{results[name]['spread']:.0%}" for name in (peers[0], OURS))]
        )
    return rows


def fact_row(fact: dict) -> list[str]:
    limit = ""
    if fact["at_most"] is not None:
        limit = f"{'meets' if fact['value'] <= fact['at_most'] else 'MISSES'} ≤ {fact['at_most']:g}"
    elif fact["at_least"] is not None:
        met = fact["value"] >= fact["at_least"]
        limit = f"{'meets' if met else 'MISSES'} ≥ {fact['at_least']:g}"
    return [fact["title"], f"{short(fact['value'])} {fact['unit']}".strip(), limit]


def tables(results: dict) -> str:
    parts = []
    if contests := [contest for contest in results["contests"] if not contest["cpu_target"]]:
        each = (result for contest in contests for result in contest["contenders"].values())
        costs = list(dict.fromkeys(cost for result in each for cost in result["per_operation"]))
        head = [
            "Work",
            "Over",
            "Median",
            "Spread",
            "Ours against it",
            "On TCP",
            *(f"{c}/op" for c in costs),
        ]
        parts.append(table([head, *(row for c in contests for row in contest_rows(c, costs))]))
    if contests := [contest for contest in results["contests"] if contest["cpu_target"]]:
        parts.append(table(cost_rows(contests)))
    if results["facts"]:
        parts.append(table([["Figure", "Value", "Limit"], *map(fact_row, results["facts"])]))
    return "\n".join(parts)


def chart(results: dict) -> str:
    """Each contest's ratio to its baseline, on a logarithmic scale."""
    left, step, top, per_doubling = 330, 26, 50, 62
    contests = results["contests"]
    bottom = top + step * len(contests)

    def x_of(ratio: float) -> float:
        return left + per_doubling * (1 + math.log2(min(max(ratio, 0.5), 64)))

    def text(x: float, y: float, words: str, anchor: str) -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    def line(x: float, y1: float, y2: float, colour: str) -> str:
        return f'<path d="M{x:.0f} {y1:.0f}V{y2:.0f}" stroke="{colour}"/>'

    width = x_of(64) + 50
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{bottom + 30}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, 24, results["title"], "middle"),
    ]
    for ratio in (0.5, 1, 2, 4, 8, 16, 32, 64):
        shapes.append(line(x_of(ratio), top - 6, bottom, "#666" if ratio == 1 else "#ddd"))
        shapes.append(text(x_of(ratio), bottom + 18, f"{ratio:g}x", "middle"))
    for row, contest in enumerate(contests):
        ratio, y = next(iter(contest["ratios"].values())), top + step * row
        start, end = sorted((x_of(1), x_of(ratio)))
        shapes += [
            text(left - 10, y + 14, contest["title"], "end"),
            f'<rect x="{start:.0f}" y="{y + 2}" width="{end - start:.0f}" height="16"'
            ' fill="#4a90d9"/>',
            text(end + 6, y + 14, f"{short(ratio)}x", "start"),
        ]
    return "\n".join([*shapes, "</svg>\n"])
