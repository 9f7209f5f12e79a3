"""Checked by mypy, not run. Each ignore is an error unless mypy finds that very mistake."""

import dimpipe

dimpipe.PCA(2, whiten=True).set_params(n_components=3).fit([[0.0]]).get_feature_names_out()
dimpipe.Pipeline([dimpipe.Standardize(with_mean=False), dimpipe.NMF(n_components=2)])

dimpipe.PCA(n_component=2)  # type: ignore[call-arg]
dimpipe.PCA(solver="quick")  # type: ignore[arg-type]
dimpipe.Standardize(with_mean="no")  # type: ignore[arg-type]
missing = dimpipe.PAC  # type: ignore[attr-defined]
