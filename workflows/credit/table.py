"""A generated table of loans, in which it is known what makes a default."""

import numpy as np
import pyarrow as pa

PLANTED = (
    *("utilization", "late_payments", "income", "months_since_arrears"),
    *("sector", "grade", "secured", "rate_change", "term_change"),
)
"""The columns that matter."""
NEAR_COPIES = {"utilization_last_week": "utilization", "stated_income": "income"}
"""Columns that could stand in for a planted one."""

_DEFAULT_RATE = 0.03
_LOANS_PER_CUSTOMER = 3


def loans(rows: int, month: int) -> pa.Table:
    """One month's loans: 49 features, `loan`, `customer` and `defaulted`."""
    random = np.random.default_rng(month)
    customer = random.integers(0, rows // _LOANS_PER_CUSTOMER, rows)

    def normal() -> np.ndarray:
        return random.standard_normal(rows)

    def of_customer() -> np.ndarray:
        return random.standard_normal(rows // _LOANS_PER_CUSTOMER)[customer]

    def levels(name: str, codes: np.ndarray) -> np.ndarray:
        return np.char.add(f"{name}_", codes.astype(str))

    def with_gaps(values: np.ndarray, share: float) -> pa.Array:
        return pa.array(values, mask=random.random(rows) < share)

    utilization, wealth = random.beta(2, 3, rows), of_customer()
    late, in_arrears = random.poisson(0.6, rows), random.random(rows) < 0.25
    sector, grade = random.integers(0, 12, rows), random.integers(0, 5, rows)
    secured, rate_change, term_change = random.random(rows) < 0.4, normal(), normal()
    risk = (
        3.5 * utilization
        + 0.7 * late
        - 0.7 * wealth
        + 1.2 * in_arrears  # only whether the value is there matters
        + 0.9 * np.cos(2.0 * sector)  # in no order of the levels
        + 0.4 * grade
        - 1.2 * secured
        + 0.8 * np.sign(rate_change * term_change)  # neither says anything alone
        + 0.4 * of_customer()
        + random.logistic(size=rows)
    )
    income = 40_000 * np.exp(0.5 * wealth)
    columns = {
        "loan": month * 10**8 + np.arange(rows),
        "customer": levels(f"m{month}", customer),
        "utilization": utilization.astype(np.float32),
        "late_payments": late.astype(np.int16),
        "income": with_gaps(income, 0.05),
        "months_since_arrears": pa.array(random.uniform(1, 60, rows), mask=~in_arrears),
        "sector": levels("sector", sector),
        "grade": np.array(list("ABCDE"))[grade],
        "secured": secured,
        "rate_change": rate_change,
        "term_change": term_change,
        "utilization_last_week": utilization + 0.08 * normal(),
        "stated_income": income * np.exp(0.3 * normal()),
        "currency_rate": np.ones(rows),
        "country": np.full(rows, "NL"),
    }
    for name, count in {"branch": 40, "channel": 4, "broker": 25, "product": 8}.items():
        columns[name] = levels(name, random.integers(0, count, rows))
    columns |= {f"profile_{at}": of_customer() for at in range(6)}
    columns |= {f"bureau_{at}": with_gaps(np.exp(normal()), 0.2) for at in range(10)}
    columns |= {f"count_{at}": random.poisson(2, rows).astype(np.int32) for at in range(6)}
    columns |= {f"balance_{at}": 1000 * normal() for at in range(10)}
    columns["defaulted"] = risk > np.quantile(risk, 1 - _DEFAULT_RATE)
    return pa.table(columns)
