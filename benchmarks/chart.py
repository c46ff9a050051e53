"""The launch times as an SVG bar chart: a bar for the median, a dot for each sample."""

LEFT, WIDTH, ROW = 200, 520, 30


def draw(figures):
    rows = {n[8:-3]: each for n, each in figures.items() if n.startswith("launch: ")}
    scale = WIDTH / max(each["worst"] for each in rows.values())
    parts = [
        '<text x="10" y="20" font-weight="bold">From submitting a task to its first line</text>'
    ]
    for place, (name, each) in enumerate(sorted(rows.items(), key=lambda row: row[1]["median"])):
        y, colour = 34 + place * ROW, "#56b4e9" if "slot" in name else "#c4c9ce"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{each["median"] * scale:.1f}" height="22"'
            f' fill="{colour}"/>',
            *(
                f'<circle cx="{LEFT + s * scale:.1f}" cy="{y + 11}" r="2"/>'
                for s in each["samples"]
            ),
            f'<text x="{LEFT + each["worst"] * scale + 8:.1f}" y="{y + 15}">'
            f"{each['median']:.2f} s</text>",
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {40 + ROW * len(rows)}"'
        ' font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
