"""Rendering Matplotlib figures as inline SVG, with text stored as text rather than as paths."""

import io
import warnings
from collections.abc import Callable
from functools import wraps

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FIGURE_WIDTH_INCHES = 8

_RC_PARAMS = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # otherwise a label with two dollar signs is parsed as mathtext
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


def render_as_svg[**Params](draw_figure: Callable[Params, Figure]) -> Callable[Params, Markup]:
    """Decorate `draw_figure` to return SVG markup. The caller's `rcParams` are neither used nor modified."""

    @wraps(draw_figure)
    def render_figure(*args: Params.args, **kwargs: Params.kwargs) -> Markup:
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_RC_PARAMS)  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders the text with its fonts
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            draw_figure(*args, **kwargs).savefig(buffer := io.StringIO(), format="svg", metadata=metadata)
        return Markup("<svg" + buffer.getvalue().partition("<svg")[2])

    return render_figure


def create_figure(height_inches: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure((FIGURE_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, figure.add_subplot()


def truncate_label(text: str, max_length: int = 24) -> str:
    """Replace non-printable characters with spaces, and truncate to `max_length` with an ellipsis."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable if len(printable) <= max_length else printable[: max_length - 1] + "…"
