#!/usr/bin/env python3
"""Compares the default model of tables with scikit-learn's boosted trees.

    tables.py FILE.csv:TARGET... [--splits 5] [-- FLAGS OF TRAIN]

Each split keeps a fifth of the rows from both. The trees get all other rows, and the columns that
shardwise took. A table passes within 2 points of their accuracy, or 5% of their RMSE.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

SHARDWISE = os.environ.get("SHARDWISE", "target/release/shardwise")
MOST_CATEGORIES = 255


def shardwise(*arguments: object) -> Any:
    done = subprocess.run(
        [SHARDWISE, *map(str, arguments), "--json"], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def for_trees(rows: pd.DataFrame, schema: dict[str, Any]) -> pd.DataFrame:
    """The inputs as a careful user prepares them: dates by their parts, texts as categories."""
    columns = {}
    formats = schema.get("formats", [{"kind": "number"}] * len(schema["inputs"]))
    for name, kind in zip(schema["inputs"], (it["kind"] for it in formats), strict=True):
        cells = rows[name]
        if kind == "date":
            dates = pd.to_datetime(cells, utc=True, format="mixed").dt
            columns[name] = dates.date.map(lambda it: np.nan if pd.isna(it) else it.toordinal())
            columns |= {
                f"{name} {it}": getattr(dates, it) for it in ("month", "day_of_week", "hour")
            }
        elif pd.api.types.is_numeric_dtype(cells):
            columns[name] = cells.astype(float)
        else:
            common = cells.value_counts().index[:MOST_CATEGORIES]
            columns[name] = cells.where(cells.isin(common)).astype("category")
    return pd.DataFrame(columns)


def of_trees(rows: pd.DataFrame, is_test: Any, schema: dict[str, Any]) -> Any:
    x, y = for_trees(rows, schema), rows[schema["target"]]
    kind = HistGradientBoostingClassifier if schema["classes"] else HistGradientBoostingRegressor
    return kind(random_state=0).fit(x[~is_test], y[~is_test]).predict(x[is_test])


def score(predicted: Any, truth: Any, classifies: bool) -> float:
    """The accuracy in points, or the RMSE."""
    if classifies:
        is_number = pd.api.types.is_float_dtype(truth) or pd.api.types.is_integer_dtype(truth)
        kind = float if is_number else str
        return 100 * float(
            np.mean(np.array(predicted).astype(kind) == np.array(truth).astype(kind))
        )
    return float(np.sqrt(np.mean((np.array(predicted) - np.array(truth)) ** 2)))


def compare(path: str, target: str, splits: int, flags: list[str]) -> bool:
    rows = pd.read_csv(path).dropna(subset=target)
    scores, longest = [], 0.0
    for split in range(splits):
        is_test = np.random.default_rng(split).permutation(len(rows)) < len(rows) // 5
        with tempfile.TemporaryDirectory() as folder:
            train, test, run = (Path(folder, it) for it in ("train.csv", "test.csv", "run"))
            rows[~is_test].to_csv(train, index=False)
            rows[is_test].to_csv(test, index=False)
            start = time.perf_counter()
            shardwise("train", "-d", train, "--target", target, "-o", run, *flags)
            longest = max(longest, time.perf_counter() - start)
            schema = json.loads((run / "config.json").read_text())["model"]["schema"]
            predictions = shardwise("predict", run, test)["predictions"]
        classifies = bool(schema["classes"])
        ours = [it["label" if classifies else "value"] for it in predictions]
        both = ours, of_trees(rows, is_test, schema)
        scores.append([score(it, rows[target][is_test], classifies) for it in both])
    own, trees = np.mean(scores, axis=0)
    gain = own - trees if classifies else 100 * (1 - own / trees)
    passes = bool(gain >= (-2 if classifies else -5))
    print(
        f"{Path(path).stem + ':' + target:32} {len(rows):6} rows  "
        f"{'accuracy' if classifies else 'RMSE':8} {own:9.4g} against {trees:9.4g}  "
        f"{gain:+6.1f}{' points' if classifies else '%':7} {longest:5.1f} s  "
        f"{'' if passes else 'BEHIND'}",
        flush=True,
    )
    return passes


def main() -> None:
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="FILE.csv:TARGET")
    parser.add_argument("--splits", type=int, default=5)
    options, flags = parser.parse_args(own), sys.argv[len(own) + 2 :]
    named = [it.rpartition(":") for it in options.tables]
    passed = [compare(path, target, options.splits, flags) for path, _, target in named]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
