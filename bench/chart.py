"""A bar chart, as SVG."""

from html import escape

_WIDTH, _LEFT, _LONGEST, _ROW = 740, 220, 440, 30


def chart(title: str, bars: list[tuple[str, float, bool]]) -> str:
    """Each bar has a label and a value, and may be picked out."""
    bars = sorted(bars, key=lambda bar: -bar[1])
    height = _ROW * (len(bars) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" role="img" '
        'font-family="sans-serif" font-size="14" fill="#222">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="{_ROW - 4}" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (label, value, picked) in enumerate(bars):
        top, length = _ROW * number + 45, round(_LONGEST * value / bars[0][1])
        parts += [
            f'<text x="{_LEFT - 10}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length}" height="20" fill="{"#1f6feb" if picked else "#aab"}"/>',
            f'<text x="{_LEFT + length + 8}" y="{top + 15}">{value:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
