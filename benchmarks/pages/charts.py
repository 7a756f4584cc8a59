"""The charts of the docs, as SVG."""

from collections.abc import Mapping, Sequence

from qcnn_jax.reporting.charts import create_axis

_BLUE, _GRAY, _ORANGE = "#2166ac", "#999", "#c2540a"

# (epoch, accuracy in percent).
type Curve = Sequence[tuple[float, float]]


def _format_svg(title: str, height: int, shapes: list[str]) -> str:
    size = f'width="590" height="{height}" font-family="sans-serif" font-size="13"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">{title}</text>',
    ]
    return "\n".join([*head, *shapes, "</svg>\n"])


def _format_text(x: float, y: float, text: str, anchor: str = "start", color: str = "black") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{color}">{text}</text>'


def draw_speedups(ratios: Mapping[str, float]) -> str:
    """Draws a bar for each preset's speed, as a multiple of PyTorch's."""
    left, scale, bottom = 190, 340 / max(ratios.values()), 40 + 24 * len(ratios)
    shapes = []
    for row, (preset, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        top, color = 40 + 24 * row, _BLUE if ratio >= 1 else _GRAY
        shapes += [
            _format_text(left - 8, top + 13, preset, "end"),
            f'<rect x="{left}" y="{top}" width="{scale * ratio:.0f}" height="18" fill="{color}"/>',
            _format_text(left + scale * max(ratio, 1) + 6, top + 13, f"{ratio:.2f}"),
        ]
    baseline_x = round(left + scale)
    shapes += [
        f'<path d="M{baseline_x} 34V{bottom}" stroke="black"/>',
        _format_text(baseline_x, bottom + 15, "PyTorch", "middle"),
    ]
    return _format_svg(
        "Training speed on two CPU cores, as a multiple of PyTorch's", bottom + 26, shapes
    )


def draw_learning_curves(title: str, train: Curve, test: Curve, published: Sequence[float]) -> str:
    """Draws the accuracy by epoch, over a band that spans the `published` accuracies."""
    left, top, width, height = 44, 40, 520, 260
    epochs, accuracies = zip(*train, *test, strict=True)
    _, length, x_ticks = create_axis(0, max(epochs))
    minimum, span, y_ticks = create_axis(min(*accuracies, *published), max(*accuracies, *published))
    right, bottom = left + width, top + height

    def get_coordinates(epoch: float, accuracy: float) -> tuple[float, float]:
        return left + width * epoch / length, bottom - height * (accuracy - minimum) / span

    shapes = [_format_text(left + width / 2, bottom + 36, "Epoch", "middle")]
    shapes += [_format_text(left + width * x, bottom + 18, label, "middle") for x, label in x_ticks]
    for y, label in ((bottom - height * y, label) for y, label in y_ticks):
        shapes += [f'<path d="M{left} {y:.0f}H{right}" stroke="#e1e5ec"/>']
        shapes += [_format_text(left - 8, y + 4, label, "end")]
    low, high = (get_coordinates(0, accuracy)[1] for accuracy in published)
    shapes += [f'<path d="M{left} {low:.1f}H{right}V{high:.1f}H{left}" fill="#f0b27a"/>']
    for curve, color in ((train, _GRAY), (test, _BLUE)):
        points = " ".join("{:.1f},{:.1f}".format(*get_coordinates(*point)) for point in curve)
        shapes += [f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>']
    for x, y in (get_coordinates(*point) for point in test):
        shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{_BLUE}"/>']
    legend = {
        "Test": _BLUE,
        "Training, with dropout": "#777",
        "Published test results, at the last epoch: {}% to {}%".format(*published): _ORANGE,
    }
    for row, (name, color) in enumerate(legend.items()):
        shapes += [_format_text(right, bottom - 48 + 18 * row, name, "end", color)]
    return _format_svg(title, bottom + 46, shapes)
