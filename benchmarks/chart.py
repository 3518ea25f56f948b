"""Draws docs/performance.svg from the ratios in the first table of docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, SCALE, ROW = 250, 110, 22


def main():
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    rows = [[cell.strip(" *×") for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]  # noqa: RUF001
    height, parts = ROW * (len(rows) + 2), []
    for index, (model, row, _, _, ratio, *_) in enumerate(rows):
        top, width = ROW * index + 8, float(ratio) * SCALE
        label = escape(f"{model}, {row}")
        colour = "#2f7fc1" if float(ratio) >= 1 else "#c9553d"
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{top + 13}">{ratio}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + SCALE} 4V{height - 28}" stroke="#222" stroke-dasharray="4"/>',
        f'<text x="{LEFT + SCALE}" y="{height - 12}" text-anchor="middle">llama.cpp = 1</text>',
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="13">'  # noqa: E501
    background = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "performance.svg").write_text("\n".join([head, background, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
