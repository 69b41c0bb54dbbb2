"""A figure that a notebook can show. It imports matplotlib, so it is itself imported on first use."""

from io import BytesIO

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """Jupyter shows a plain Figure as a picture only once pyplot has been used, and we never use it."""

    def _repr_png_(self) -> bytes:
        picture = BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()
