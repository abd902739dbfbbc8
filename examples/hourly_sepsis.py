"""The risk of sepsis at every hour of an ICU stay, from that hour and the earlier ones.

Run it as ``python examples/hourly_sepsis.py sepsis2019.parquet``. The file holds stays of the
PhysioNet 2019 challenge, with a line for each hour and a column ``part`` of "train" or "test".
"""

import sys

import pandas as pd

import pytsm

table = pd.read_parquet(sys.argv[1])
static = ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime"]
sepsis = table.set_index(["id", "ICULOS"])["SepsisLabel"]  # matched to rows by id and hour


def hours(part):
    stays = table[table["part"] == part].drop(columns=["part", "SepsisLabel"])
    return pytsm.read_panel(stays, time="ICULOS", static=static).each_step()


model = pytsm.Classifier(random_state=0).fit(hours("train"), sepsis)
print(pytsm.evaluate(model, hours("test"), sepsis).to_string(index=False))
