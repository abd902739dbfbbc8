"""The risk of each new ICU stay, and the most similar past stays.

``python examples/icu_risk.py`` uses a simulated cohort; ``python examples/icu_risk.py FOLDER``
uses sets A and B of PhysioNet 2012.
"""

import sys

import pandas as pd

import pytsm

if len(sys.argv) > 1:
    past, died = pytsm.datasets.read_physionet2012(sys.argv[1], "a")
    new, outcome = pytsm.datasets.read_physionet2012(sys.argv[1], "b")
else:
    cohort, died = pytsm.datasets.simulate_icu(900)
    past, new, outcome = cohort[:600], cohort[600:], died

model = pytsm.Classifier(random_state=0).fit(past, died)
risk = pd.Series(model.predict_proba(new)[:, 1], index=new.ids)
print(pytsm.evaluate(model, new, outcome).to_string(index=False))

retriever = pytsm.Retriever(random_state=0).fit(past, died).add(past)
hits = retriever.search(new.by_id([risk.idxmax()]), k=5)
hits["died"] = hits["id"].map(died)
print(f"Stay {risk.idxmax()} has the highest risk, {risk.max():.0%}. The nearest past stays:")
print(hits[["rank", "id", "distance", "died"]].to_string(index=False))
