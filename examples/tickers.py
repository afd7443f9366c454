"""Drawdown, a 252-day high, volatility and correlation for many tickers, and an update after one more day.

    python examples/tickers.py [PARQUET]

The file has the columns date, ticker and close. The prices in tickers.parquet are made up. The script stores all days
but the last under the name example/closes, and then appends that day. It uses the service at TENSORD_URL, or else the
one on this machine.
"""

import argparse
import math
from pathlib import Path

import pandas as pd

import tensord as td

NAME = "example/closes"
YEAR, MONTH = 252, 21  # in trading days


def daily_returns(closes: td.Tensor) -> td.Tensor:
    return closes[1:] / closes[:-1] - 1


def worst_drawdowns(closes: td.Tensor, table: pd.DataFrame) -> pd.DataFrame:
    """Return each ticker's largest fall from an earlier peak, with the dates of that peak and of the trough."""
    peak, peak_row = td.cummax(closes, dim=0)
    fall = 1 - closes / peak
    trough_row = td.argmax(fall, axis=0, keepdims=True)
    rows = {"peak": td.take_along_axis(peak_row, trough_row, axis=0)[0], "trough": trough_row[0]}
    dates = {name: table.index[row.numpy()] for name, row in rows.items()}
    return pd.DataFrame({"drawdown": td.to_frame(td.max(fall, axis=0), like=table), **dates})


def latest_figures(closes: td.Tensor, table: pd.DataFrame) -> pd.DataFrame:
    """Return the last day's 252-day high and annualized volatility. Only the last year of `closes` is read."""
    recent = closes[-YEAR:]
    high = td.rolling_max(recent, YEAR, dim=0, min_periods=1).values
    volatility = td.rolling_std(daily_returns(recent), MONTH, dim=0, min_periods=15) * math.sqrt(YEAR)
    figures = {"high": high[-1], "volatility": volatility[-1]}
    return pd.DataFrame({name: td.to_frame(figure, like=table) for name, figure in figures.items()})


def analyse(closes: td.Tensor, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a summary with a row for each ticker, and the correlations of their daily returns."""
    summary = worst_drawdowns(closes, table).join(latest_figures(closes, table))
    return summary, td.to_frame(td.corrcoef(daily_returns(closes), rowvar=False), like=table[:0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("tickers.parquet"))
    table = pd.read_parquet(parser.parse_args().file).pivot(index="date", columns="ticker", values="close")

    with td.connect() as service:
        service.tensors[NAME] = table[:-1]
        summary, _ = analyse(service.tensors[NAME], table[:-1])
        print(f"Until {table.index[-2]:%Y-%m-%d}:", summary.round(4).to_string(), sep="\n")

        service.tensors.append(NAME, table[-1:])
        summary, correlations = analyse(service.tensors[NAME], table)
        print(f"\nUntil {table.index[-1]:%Y-%m-%d}:", summary.round(4).to_string(), sep="\n")
        print("\nCorrelations:", correlations.round(2).to_string(), sep="\n")
        del service.tensors[NAME]


if __name__ == "__main__":
    main()
