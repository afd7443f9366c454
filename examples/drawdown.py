"""The maximum drawdown of a portfolio, its dates, and how it depends on each holding and each price.

    python examples/drawdown.py [TABLE]

The table has a date and then a price for each holding. A day on which a price is missing is skipped. The prices in
prices.csv are made up. The script uses the service at TENSORD_URL, or else the one on this machine.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import tensord as td

MISSING = ("", "NA", "null", "#N/A")


def drawdown(shares: td.Tensor, prices: td.Tensor) -> tuple[td.Tensor, tuple[td.Tensor, td.Tensor]]:
    """Return the largest fall from an earlier peak, as a fraction of it, and the rows of that peak and the trough."""
    is_incomplete = td.mask_of(prices).any(axis=1)
    worth = td.with_mask((prices * shares).sum(axis=1), is_incomplete)
    peak, peak_at = td.cummax(worth, dim=0)
    fall = 1 - worth / peak
    trough_at = fall.argmax()
    return fall[trough_at], (peak_at[trough_at], trough_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, default=Path(__file__).with_name("prices.csv"))
    with parser.parse_args().table.open(newline="", encoding="utf-8-sig") as file:
        (_, *names), *rows = filter(None, csv.reader(file))
    dates = [row[0] for row in rows]
    prices = td.asarray([[None if cell.strip() in MISSING else float(cell) for cell in row[1:]] for row in rows])

    value_and_gradients = td.value_and_grad(drawdown, argnums=(0, 1), has_aux=True)
    (worst, (peak, trough)), (by_shares, by_price) = value_and_gradients(td.ones(len(names)), prices)

    print(f"one share of each fell by {worst:.2%}, from {dates[peak]} to {dates[trough]}")
    for name, derivative in zip(names, by_shares.tolist(), strict=True):
        print(f"per share of {name}: {derivative:+.6f}")
    for (row, column), derivative in np.ndenumerate(by_price.numpy()):
        if derivative:
            print(f"per unit of {names[column]}'s price on {dates[row]}: {derivative:+.6f}")


if __name__ == "__main__":
    main()
