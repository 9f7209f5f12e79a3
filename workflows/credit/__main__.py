"""Which of 49 columns predict that a loan defaults?

Generates two months of loans, selects on the first, and applies the result to the second. There it
is compared with scikit-learn's RFE. It needs LightGBM and pandas.
"""

import argparse
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import yaml
from lightgbm import LGBMClassifier
from sklearn.feature_selection import RFE
from sklearn.metrics import roc_auc_score

import dimpipe
from workflows.credit.table import PLANTED, loans

JOB = Path(__file__).with_name("job.yaml")
NOT_FEATURES = ["loan", "customer", "defaulted"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m workflows.credit", description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000, help="in each month")
    parser.add_argument("--folder", type=Path, default=JOB.with_name("data"))
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    months = [folder / f"{name}.parquet" for name in ("january", "february")]
    for number, path in enumerate(months, 1):
        pq.write_table(loans(options.rows, number), path)

    paths = {"input.path": months[0], "output": folder / "result"}
    result = dimpipe.run(JOB, paths, overwrite=True)
    dimpipe.apply(result, months[1], folder / "selected.parquet", overwrite=True)
    print(result)
    schema = pq.read_schema(folder / "selected.parquet")
    kept = [name for name in schema.names if name not in (*NOT_FEATURES, "id", "target", "groups")]
    print("\nFebruary's columns:", ", ".join(f"{one} ({schema.field(one).type})" for one in kept))

    train, test = (pq.read_table(path).to_pandas(strings_to_categorical=True) for path in months)
    features = train.columns.drop(NOT_FEATURES).tolist()
    choices = {
        "dimpipe": kept,
        "RFE, as many": by_rfe(train, features, len(kept)),
        "RFE, 15": by_rfe(train, features, 15),
        "planted": list(PLANTED),
        "all": features,
    }
    print("\n| Choice | Columns | Planted | AUC in February |\n|---|--:|--:|--:|")
    for name, columns in choices.items():
        fitted = model().fit(train[columns], train.defaulted)
        auc = roc_auc_score(test.defaulted, fitted.predict_proba(test[columns])[:, 1])
        print(f"| {name} | {len(columns)} | {len(set(columns) & set(PLANTED))} | {auc:.4f} |")


def model() -> LGBMClassifier:
    """The job's own."""
    [step] = yaml.safe_load(JOB.read_text())["steps"]
    params = step["select_embedded"]["learner"]["estimator"]["params"]
    return LGBMClassifier(**params, importance_type="gain", n_jobs=1, verbose=-1)


def by_rfe(table: pd.DataFrame, features: list[str], count: int) -> list[str]:
    """RFE takes only numbers, so it is given each category's codes."""
    x = table[features].apply(lambda one: one.cat.codes if one.dtype == "category" else one)
    selector = RFE(model(), n_features_to_select=count, step=0.1).fit(x, table.defaulted)
    return selector.get_feature_names_out().tolist()


if __name__ == "__main__":
    main()
