"""Whether a hospital stay will last over a week, as of 24 hours after admission, from raw events.

Run it as ``python examples/meds_long_stay.py mimic_iv_demo_meds.parquet``, or on any MIMIC-IV
events in the MEDS format. The demo has only 100 patients, so its intervals are wide.
"""

import sys

import pandas as pd

import pytsm

# The labels: a line for each stay that was still going on a day after admission.
events = pd.read_parquet(sys.argv[1], columns=["subject_id", "time", "code"]).sort_values("time")
admissions = events[events["code"].str.startswith("HOSPITAL_ADMISSION")]
discharges = events[events["code"].str.startswith("HOSPITAL_DISCHARGE")]
discharges = discharges.assign(left=discharges["time"])
stays = pd.merge_asof(admissions, discharges, on="time", by="subject_id", direction="forward")
stays["as_of"] = stays["time"] + pd.Timedelta("24h")
stays = stays[stays["left"] > stays["as_of"]]
long_stay = (stays["left"] - stays["time"] > pd.Timedelta("7D")).to_numpy()

# Each row holds a patient's codes and values of the 30 days up to that date, and nothing later.
cases = pytsm.read_meds(sys.argv[1]).at(stays["subject_id"], stays["as_of"], lookback="30D")
held_out = cases.groups % 3 == 0  # a third of the patients, with all their stays
model = pytsm.Classifier(random_state=0).fit(cases[~held_out], long_stay[~held_out])
print(pytsm.evaluate(model, cases[held_out], long_stay[held_out]).to_string(index=False))
