"""Gradient descent on raw and on scaled houses. Run it from the directory that holds data/.

python docs/tutorial.py [FIGURE]
"""

import sys

import numpy as np
import polars as pl
from matplotlib.figure import Figure

import streamscale as ss

FEATURES = ["size", "bedrooms"]
STEPS = 100_000
RAW_COLOR = "#c2410c"
SCALED_COLOR = "#1d4ed8"


def build_design_matrix(houses):
    """Return a column of ones for the intercept, then the features."""
    return np.column_stack([np.ones(len(houses)), houses.select(FEATURES).to_numpy()])


def run_gradient_descent(X, y, steps):
    """Return θ at every step from zero, with the learning rate of the steepest direction."""
    curvature = X.T @ X / len(y)
    moment = X.T @ y / len(y)
    rate = 1 / np.linalg.eigvalsh(curvature)[-1]
    path = np.zeros((steps + 1, X.shape[1]))
    for step in range(steps):
        path[step + 1] = path[step] - rate * (curvature @ path[step] - moment)
    return path


def compute_rmse(X, y, thetas):
    """Return the root mean squared error of each θ."""
    squares = ((thetas @ (X.T @ X)) * thetas).sum(axis=-1) - 2 * thetas @ (X.T @ y) + y @ y
    return np.sqrt(squares / len(y))


def solve_least_squares(X, y):
    return np.linalg.lstsq(X, y)[0]


def draw_contours(axes, X, y, path, color):
    """Draw the error over the two weights at the best intercept, with both axes to one scale."""
    best = solve_least_squares(X, y)
    half_width = 0.75 * np.abs(best[1:]).max()
    offsets = np.sinh(np.linspace(-9, 9, 601)) / np.sinh(9) * half_width  # finest at the minimum
    middle = best[1:] / 2
    ticks = [
        np.union1d(m + np.linspace(-half_width, half_width, 200), b + offsets)
        for m, b in zip(middle, best[1:], strict=True)
    ]
    weights = np.stack(np.meshgrid(*ticks), axis=-1)
    errors = compute_rmse(X[:, 1:] - X[:, 1:].mean(axis=0), y - y.mean(), weights)
    levels = np.geomspace(1.1 * errors.min(), errors.max(), 9)
    axes.contour(*ticks, errors, levels, colors="0.7", linewidths=0.8)
    axes.plot(*path[:, 1:].T, color=color)
    axes.plot(*path[[*range(12), -1], 1:].T, "o", color=color, markersize=4)
    axes.plot(*best[1:], "*", color="black", markersize=12)
    label = {"xytext": (0, -20), "textcoords": "offset points", "ha": "center"}
    for text, point in [("start", path[0]), ("minimum", best)]:
        axes.annotate(text, point[1:], **label, bbox={"color": "white", "pad": 1})
    axes.set(xlabel="weight of size", ylabel="weight of bedrooms", aspect="equal")
    axes.set(
        xlim=middle[0] + np.array([-half_width, half_width]),
        ylim=middle[1] + np.array([-half_width, half_width]),
    )
    axes.locator_params(nbins=5)


def draw_figure(runs, y, figure_path):
    figure = Figure(figsize=(13, 4.1), layout="constrained")
    curves, *panels = figure.subplots(1, 3)
    for axes, (name, X, path, color) in zip(panels, runs, strict=True):
        excess = compute_rmse(X, y, path[1:]) - compute_rmse(X, y, solve_least_squares(X, y))
        curves.loglog(np.arange(1, len(path)), excess.clip(min=1e-3), color=color, label=name)
        draw_contours(axes, X, y, path, color)
        axes.set_title(f"Cost contours and path: {name}")
    curves.set(title="Convergence", xlabel="step", ylabel="error above least squares ($)")
    curves.set_ylim(bottom=1e-2)
    curves.legend()
    figure.savefig(figure_path, dpi=100)


def main(figure_path="tutorial.png"):
    train = pl.read_parquet("data/train.parquet")
    test = pl.read_parquet("data/test.parquet")
    scaler = ss.fit("data/train.parquet", columns=FEATURES)
    y = train["price"].to_numpy()
    raw = build_design_matrix(train)
    scaled = build_design_matrix(scaler.transform(train))
    raw_path = run_gradient_descent(raw, y, STEPS)
    scaled_path = run_gradient_descent(scaled, y, 100)

    coef, intercept = scaler.unscale_coefficients(scaled_path[-1, 1:], scaled_path[-1, 0])
    exact = solve_least_squares(raw, y)
    raw_test = build_design_matrix(test)
    scaled_test = build_design_matrix(scaler.transform(test))
    results = [
        (f"raw, {STEPS:,} steps", raw_path[-1], raw_test @ raw_path[-1]),
        ("scaled, 100 steps", np.r_[intercept, coef], scaled_test @ scaled_path[-1]),
        ("least squares", exact, raw_test @ exact),
    ]
    print(f"{'':20}{'intercept':>11}{'size':>9}{'bedrooms':>11}{'test error':>12}")
    for name, theta, predicted in results:
        test_rmse = np.sqrt(np.mean((predicted - test["price"].to_numpy()) ** 2))
        print(f"{name:20}{theta[0]:11.2f}{theta[1]:9.2f}{theta[2]:11.2f}{test_rmse:12.0f}")
    draw_figure(
        [("raw", raw, raw_path, RAW_COLOR), ("scaled", scaled, scaled_path, SCALED_COLOR)],
        y,
        figure_path,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
