"""Reading a picture back."""

import io

import numpy as np

AWKWARD = r"_a $\bad{$ <b>"  # mathtext would fail on it, and a legend would drop it


def line(ax, label):
    [found] = [each for each in ax.lines if each.get_label().strip().startswith(label)]
    return found.get_xydata().T


def remarks(ax):
    return ax.get_title("right")


def legend(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=20)


def outline(contours, level):
    return np.concatenate([piece for piece in contours.allsegs[level] if len(piece)]).T
