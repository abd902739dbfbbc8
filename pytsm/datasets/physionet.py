"""The PhysioNet/CinC Challenge 2012 (Silva, Moody, Scott, Celi and Mark; ODC-By 1.0)."""

import io
import os
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pytsm.data import names
from pytsm.data.assembly import Assembly
from pytsm.data.ids import find_ids
from pytsm.data.panel import Panel

VARIABLES = (
    *("ALP", "ALT", "AST", "Albumin", "BUN", "Bilirubin", "Cholesterol", "Creatinine", "DiasABP"),
    *("FiO2", "GCS", "Glucose", "HCO3", "HCT", "HR", "K", "Lactate", "MAP", "MechVent", "Mg"),
    *("NIDiasABP", "NIMAP", "NISysABP", "Na", "PaCO2", "PaO2", "Platelets", "RespRate", "SaO2"),
    *("SysABP", "Temp", "TroponinI", "TroponinT", "Urine", "WBC", "Weight", "pH"),
)
DESCRIPTORS = "Age", "Gender", "Height", "Weight", "ICUType"
STATIC = "Age", "Gender", "Height", "AdmissionWeight", *(f"ICUType={unit}" for unit in range(1, 5))
PARAMETERS = list(dict.fromkeys((*VARIABLES, *DESCRIPTORS, "RecordID")))
HEADER = "Time,Parameter,Value"


def read_physionet2012(folder: str | os.PathLike[str], name: str = "a") -> tuple[Panel, pd.Series]:
    """The ICU stays of ``set-NAME`` (a folder or an archive), and who died in hospital.

    Rows are sorted by RecordID. Times are hours since admission, and each stay has a step at 0.
    -1 becomes missing and repeated measurements are averaged; outliers are left as they are.

    Args:
        folder: Holds the set and its ``Outcomes-NAME.txt``.
        name: The set: "a", "b" or "c".

    Returns:
        The Panel, and the deaths by id.

    Example:
        >>> panel, died = pytsm.datasets.read_physionet2012("physionet2012", "a")
    """
    folder = Path(folder).expanduser()
    source, outcomes = _find_set(folder, name), folder / f"Outcomes-{name}.txt"
    if not outcomes.is_file():
        raise FileNotFoundError(f"{outcomes} is missing; it is published beside set-{name}")
    try:
        panel = _parse(_read_stays(source))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{source} is not a set of PhysioNet 2012 stays: {error}") from None
    table = pd.read_csv(outcomes)
    if not {"RecordID", "In-hospital_death"} <= set(table):
        raise ValueError(f"{outcomes} must have the columns RecordID and In-hospital_death")
    rows = find_ids(panel.ids, pd.Index(table["RecordID"]), str(outcomes))
    died = table["In-hospital_death"].to_numpy()[rows]
    return panel, pd.Series(died, pd.Index(panel.ids, name="id"), name="died")


def _find_set(folder: Path, name: str) -> Path:
    for suffix in "", ".tar.gz", ".tgz", ".tar", ".zip":
        if (path := folder / f"set-{name}{suffix}").exists():
            return path
    raise FileNotFoundError(
        f"{folder} holds no set-{name} folder or archive; "
        "get it from https://physionet.org/content/challenge-2012/"
    )


def _is_stay(path: str) -> bool:
    file = PurePosixPath(path)
    return file.suffix == ".txt" and file.stem.isdigit()


def _read_stays(source: Path) -> dict[str, bytes]:
    if source.is_dir():
        return {str(file): file.read_bytes() for file in source.rglob("*") if _is_stay(file.name)}
    if source.suffix == ".zip":
        with zipfile.ZipFile(source) as zipped:
            return {name: zipped.read(name) for name in zipped.namelist() if _is_stay(name)}
    with tarfile.open(source) as tar:
        files = ((m.name, tar.extractfile(m)) for m in tar if m.isfile() and _is_stay(m.name))
        return {name: file.read() for name, file in files if file}


def _parse(stays: dict[str, bytes]) -> Panel:
    if not stays:
        raise ValueError("it holds no file named like 132539.txt")
    records = {int(PurePosixPath(path).stem): path for path in stays}
    ids = np.array(sorted(records))
    # One parse for all files; each file's header stays, as the mark of a new stay.
    texts = [stays[records[id]].removeprefix(b"\xef\xbb\xbf") for id in ids]
    for id, text in zip(ids, texts, strict=True):
        if not text.startswith(HEADER.encode()):
            raise ValueError(f"{records[id]} does not begin with {HEADER}")
    table = pyarrow.csv.read_csv(
        io.BytesIO(b"\n".join(texts)),
        pyarrow.csv.ReadOptions(column_names=HEADER.split(",")),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types={"Time": pa.string(), "Parameter": pa.string(), "Value": pa.float32()},
            null_values=["Value", ""],
        ),
    )
    headers = pc.equal(table["Time"], "Time").to_numpy()
    series = (np.cumsum(headers) - 1)[~headers]
    table = table.filter(~headers)

    clock = table["Time"].combine_chunks().dictionary_encode()
    hours = np.array([_hours(text) for text in clock.dictionary.to_pylist()])[clock.indices]
    parameter = table["Parameter"].combine_chunks().dictionary_encode()
    columns = names.positions(parameter.dictionary.to_pylist(), PARAMETERS)[parameter.indices]
    values = table["Value"].to_numpy()
    values = np.where((values == -1) | np.isinf(values), np.nan, values)

    static = np.full((len(ids), len(DESCRIPTORS)), np.nan, np.float32)
    admission = np.flatnonzero((hours == 0) & (values == values))
    for place, descriptor in enumerate(DESCRIPTORS):
        rows = admission[columns[admission] == PARAMETERS.index(descriptor)]
        static[series[rows], place] = values[rows]
    unit = static[:, -1:]
    static = np.hstack([static[:, :-1], (unit == np.arange(1, 5)) + 0 * unit])

    measured = (columns >= 0) & (columns < len(VARIABLES))
    assembly = Assembly()
    assembly.add_cells(series, hours, columns * measured, np.where(measured, values, np.nan))
    times, cells, lengths = assembly.finish(len(ids), np.arange(len(VARIABLES)), hours.dtype)
    return Panel.of_series(
        times, cells, ids, lengths, variables=VARIABLES, _static=static, static_names=STATIC
    )


def _hours(text: str) -> float:
    hours, colon, minutes = text.partition(":")
    if not (hours.isdigit() and colon and minutes.isdigit()):
        raise ValueError(f"the time {text!r} is not HH:MM")
    return int(hours) + int(minutes) / 60
