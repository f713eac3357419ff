import re

import pandas as pd
import pytest

from torch_dfo.studies.aquifer.options import InputFiles
from torch_dfo.studies.aquifer.samples import read_daily_series
from torch_dfo.studies.settings import StudyError

DAYS = pd.date_range("2002-05-11", periods=4)
HEADS = [1374.76, 1374.5, 1375.0, -3.25]


def table(row="{day:%F},{head}", header="Date,Head", number=str):
    rows = [row.format(day=day, head=number(head)) for day, head in zip(DAYS, HEADS, strict=True)]
    return "\n".join([header, *rows]) + "\n"


def german(number):
    return f"{number:_.2f}".replace(".", ",").replace("_", ".")


CLEAN = table()
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


@pytest.fixture
def read(tmp_path):
    def read_heads(content, head_columns=(), missing=(), **per_file):
        path = tmp_path / "well.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        per_file = {option: [value] for option, value in per_file.items()}
        return read_daily_series(InputFiles([path], [], head_columns, [], missing, per_file))

    return read_heads


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "newest first": HEADER + "".join(reversed(ROWS)),
    "repeated day": CLEAN + ROWS[1],
    "repeated header": HEADER + ROWS[0] + HEADER + "".join(ROWS[1:]),
    "titles": "Well 7; north field\nExported,2024-01-05\n\n" + CLEAN,
    "comments": "# gauge 12, since 1950\n# 2024-01-05, 3\n" + CLEAN,
    "units and total": table(header="Date,Head\n,m") + "\nTotal,4121.01\n",
    "semicolons": table("{day:%d.%m.%Y};{head}", "Date;Head", german),
    "quoted decimal commas": table('{day:%F},"{head}"', number=german),
    "thousands": table('{day:%F},"{head}"', number="{:,}".format),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "    "),
    "day first": table("{day:%d/%m/%Y},{head}"),
    "month first": table("{day.month}/{day.day}/{day.year},{head}"),
    "month names": table('"{day:%A, %B %d, %Y}",{head}'),
    "compact": table("{day:%Y%m%d},{head}"),
    "time and zone": "Well;7\n" + table("{day:%F}T00:30:00+02:00,{head}"),
    "split dates": table("{day.day},{day:%j},{day.month},2002,{head} ", "Day ,JD,Month,Year,Head"),
    "station and flag": table("'0817',8168710,{day:%F},{head},A", "id,site_no,Date,Head,flag"),
    "saved by pandas": pd.DataFrame({"Date": DAYS, "Head": HEADS}).to_csv(),
    "units": table(header="Date,Head\nyyyy-mm-dd,m NAP"),
    "units without a date heading": table(header="When,Head\ndate,[m]"),
    "usgs rdb": table(
        "USGS\t0816\t{day:%F}\t{head}\tA",
        '# "Provisional data\n#\nagency_cd\tsite_no\tdatetime\tHead\tHead_cd\n'
        "5s\t15s\t20d\t14n\t10s",
    ),
    "knmi": table(
        "  260,{day:%Y%m%d}, {head}",
        "BRON: KNMI, De Bilt, Nederland\n\nHead = Stand, in cm\n\n# STN,YYYYMMDD, Head\n#",
    ),
    "time column": table("{day:%F},09:00,{head}", "Date,Time,Head"),
    "spaces and a time": table("{day:%F} 09:00 {head}", "Date Head"),
    "ditto marks": table('{day:%F},{head},"', "Date,Head,remark"),
    "remark of two lines": table('{day:%F},{head},"by tape,\nchecked"', "Date,Head,remark"),
    "unnamed dates": pd.Series(HEADS, DAYS, name="Head").to_csv(),
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_ordinary_variants_give_the_clean_result(read, content):
    assert read(content).heads.to_dict() == {"Head": dict(zip(DAYS, HEADS, strict=True))}


def test_a_file_without_a_header_keeps_its_first_row(read):
    assert read("".join(ROWS)).heads["column 2"].tolist() == HEADS


AMBIGUOUS = "Date,Head\n01/02/2002,1\n01/03/2002,2\n"
TWO_DATES = "Read,Filed,Head\n2002-05-11,2002-06-01,1\n2002-05-12,2002-06-02,2\n"
TWO_COLUMNS = "Date,Head (m),Depth\n2002-05-11,1,8\n2002-05-12,2,7\n"
THOUSANDS = "Date;Head\n2002-05-11;1.234\n2002-05-12;1.250\n"
TWICE = "Date,Head\n2002-05-11 06:00,1\n2002-05-11 18:00,3\n2002-05-12 06:00,5\n"
DRY = "Date,Head\n2002-05-11,1\n2002-05-12,2\n2002-05-13,dry\n"
WINDOWS = "Date,Höhe\n2002-05-11,1\n2002-05-12,2\n".encode("cp1252")


@pytest.mark.parametrize(
    ("content", "option", "value", "day", "head"),
    [
        (AMBIGUOUS, "date_format", "%d/%m/%Y", "2002-03-01", 2),
        (AMBIGUOUS, "date_format", "well.csv=%m-%d-%Y", "2002-01-03", 2),
        ("Date,Head\n11.05.02,1\n13.05.02,2\n", "date_format", "%d.%m.%y", "2002-05-13", 2),
        (TWO_DATES, "date_column", "read", "2002-05-12", 2),
        (TWO_COLUMNS, "head_columns", ["head"], "2002-05-12", 2),
        (THOUSANDS, "decimal", "point", "2002-05-12", 1.25),
        (THOUSANDS, "decimal", "comma", "2002-05-12", 1250),
        (TWICE, "repeated", "mean", "2002-05-11", 2),
        (TWICE, "repeated", "sum", "2002-05-11", 4),
        (DRY, "missing", ["Dry"], "2002-05-12", 2),
        (WINDOWS, "encoding", "cp1252", "2002-05-12", 2),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(read, content, option, value, day, head):
    with pytest.raises(StudyError, match=rf"well\.csv: .*--{option.replace('_', '-')}"):
        read(content)
    assert read(content, **{option: value}).heads.loc[day].item() == head


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no table of dates and values"),
        (CLEAN.replace("05-12", "05-32"), "line 3: '2002-05-32' is not a date"),
        (CLEAN.replace("2002-05-11", "2002-05"), "line 2: '2002-05' is not a date"),
        ("Date,Head\n13/05/2002,1\n05/14/2002,2\n", "line 3: '05/14/2002' is not a date"),
        ("Date,Head\n11/05/2002,1\n12/05/2002,2\n05/13/2002,3\n05/14/2002,4\n", "seem to be swap"),
        (CLEAN.replace(".", ","), "line 2 has more values than line 1 has names"),
        (CLEAN.replace("1375.0", "inf"), "line 4: 'inf' in column 'Head' is not a number"),
        (CLEAN.replace("1375.0", '"1375'), "quotation mark"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(StudyError, match=re.escape(message)):
        read(content)


LONG_DAYS = pd.date_range("2009-01-01", periods=30)
LONG_HEADS = [round(374.76 + 0.01 * index, 2) for index in range(30)]


def make_long_table(replacements, header="Date,head", suffix=""):
    """Thirty days of heads. `replacements` maps line numbers to their text."""
    rows = [f"{day:%F},{head}{suffix}" for day, head in zip(LONG_DAYS, LONG_HEADS, strict=True)]
    lines = dict(enumerate([header, *rows], start=1)) | replacements
    return "\n".join(lines.values()) + "\n"


@pytest.fixture
def read_inputs(tmp_path):
    def read(content, **options):
        (tmp_path / "inputs.txt").write_text(content)
        return read_daily_series(InputFiles(inputs=[tmp_path / "inputs.txt"], **options)).inputs

    return read


@pytest.mark.parametrize("header", ["Date        rain (mm)  pump (m3)", "Date rain (mm) pump (m3)"])
def test_a_blank_cell_in_an_aligned_table_stays_blank(read_inputs, header):
    rows = ["2002-05-11        1.5        100", "2002-05-12                   200"]
    rows += ["2002-05-13       12.0", "2002-05-14        0.0       3000"]
    inputs = read_inputs("\n".join([header, *rows]))
    assert inputs.fillna(-1).to_dict("list") == {
        "rain (mm)": [1.5, -1, 12, 0],
        "pump (m3)": [100, 200, -1, 3000],
    }


def test_a_blank_cell_in_an_unaligned_table_is_refused(read_inputs):
    with pytest.raises(StudyError, match="line 3 has 2 fields where others have 3"):
        read_inputs("Date rain pump\n2002-05-11 1.5 100\n2002-05-12 2000\n2002-05-13 12.0 300\n")


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (make_long_table({2: "2009-01-01,374,76"}, "Date,head,remark", ","), 2),
        (make_long_table({5: "2009-01-04,374,79,ok"}, "Date,head,status", ",ok"), 5),
        (make_long_table({}, "Date,head,remark").replace(".", ","), 2),
    ],
    ids=["one row", "text column", "every row"],
)
def test_an_unquoted_decimal_comma_is_refused(read, content, line):
    with pytest.raises(StudyError, match=f"line {line}: '374,7.' seems to be one number"):
        read(content, head_columns=["head"])


def test_integers_beside_a_sparse_column_are_two_values(read_inputs):
    rows = ["2002-05-11,0,5000", "2002-05-12,1.5,", "2002-05-13,2.5,", "2002-05-14,0,6000"]
    inputs = read_inputs("\n".join(["Date,rain,pump", *rows]))
    assert inputs.iloc[0].tolist() == [0, 5000]


@pytest.mark.parametrize("code", ["-9999.99", "-32768", "1e20", "-3.4028235e38"])
def test_an_impossible_code_is_a_missing_value(read, code):
    heads = read(make_long_table({2: f"2009-01-01,{code}"})).heads["head"]
    assert heads.dropna().tolist() == LONG_HEADS[1:]


@pytest.mark.parametrize("value", ["9999", "999.99", "-99", "0", "3747.6"])
def test_a_head_far_from_the_others_is_refused_until_it_is_declared(read, value):
    content = make_long_table({7: f"2009-01-06,{value}"})
    with pytest.raises(StudyError, match=f"line 7: {value} in column 'head' is far"):
        read(content)
    assert read(content, missing=[value]).heads["head"].count() == 29


def test_a_storm_is_no_outlier_but_a_placeholder_is_until_it_is_kept(read_inputs):
    assert read_inputs(make_long_table({7: "2009-01-06,2500"})).max().item() == 2500
    content = make_long_table({7: "2009-01-06,9999"})
    with pytest.raises(StudyError, match="line 7: 9999"):
        read_inputs(content)
    assert read_inputs(content, keep_outliers=True).max().item() == 9999


@pytest.mark.parametrize(
    ("values", "rule", "expected"), [("55", "sum", 10), ("121", "last", 1), ("114", "mean", 2)]
)
def test_repeated_rules_count_equal_rows(read, values, rule, expected):
    content = "Date,Head\n" + "".join(f"2002-05-11,{value}\n" for value in values)
    assert read(content + "2002-05-12,7\n", repeated=rule).heads["Head"].tolist() == [expected, 7]


def test_a_quotation_mark_that_would_hide_rows_is_refused(read):
    content = make_long_table(
        {4: '2009-01-03,374.78,"dry', 9: '2009-01-08,374.83,6"'}, "Date,head,x"
    )
    with pytest.raises(StudyError, match="line 4 has an unclosed quotation mark"):
        read(content)


@pytest.mark.parametrize(
    ("line", "date"), [(2, "1909-01-01"), (9, "2090-01-08"), (9, "2008-01-08"), (31, "2010-01-30")]
)
def test_a_mistyped_year_is_refused(read, line, date):
    with pytest.raises(StudyError, match=f"line {line}: the year of {date} seems mistyped"):
        read(make_long_table({line: f"{date},374.8"}))


def test_a_mostly_blank_column_keeps_its_name(read):
    blank_rows = "".join(f"{day:%F},\n" for day in pd.date_range("2002-05-15", periods=9))
    assert read(CLEAN + blank_rows).heads["Head"].dropna().tolist() == HEADS


def test_a_real_gap_of_years_is_accepted(read):
    content = make_long_table({}) + "2011-06-15,374.5\n2011-06-16,374.6\n"
    assert len(read(content).heads) == 32


def test_an_option_must_name_the_date_column(read):
    with pytest.raises(StudyError, match="--date-column names 'When', but the dates are in: Date"):
        read(CLEAN, date_column="When")


def test_a_workbook_is_read_from_the_sheet_that_has_a_table(tmp_path):
    path, heads = tmp_path / "well.XLSX", pd.DataFrame({"Date": DAYS, "Head": HEADS})

    def write(**sheets):
        with pd.ExcelWriter(path, engine="openpyxl") as workbook:
            pd.DataFrame(["Well 7"]).to_excel(workbook, sheet_name="About")
            for name, sheet in sheets.items():
                sheet.to_excel(workbook, sheet_name=name, startrow=2, index=False)

    write(north=heads)
    assert read_daily_series(InputFiles([path])).heads["Head"].tolist() == HEADS
    write(north=heads, south=heads.assign(Head=[1, 2, "dry", 4]))
    with pytest.raises(StudyError, match=r"sheets north, south\. Choose one with --sheet"):
        read_daily_series(InputFiles([path]))
    with pytest.raises(StudyError, match="line 6: 'dry'"):
        read_daily_series(InputFiles([path], per_file={"sheet": ["south"]}))
    path.write_text(CLEAN)
    with pytest.raises(StudyError, match="cannot be read as a workbook"):
        read_daily_series(InputFiles([path]))


def test_a_given_date_format_is_never_swapped_but_spares_iso_dates(read):
    with pytest.raises(StudyError, match="line 4: '05/13/2002' is not a date"):
        read(table("{day:%m/%d/%Y},{head}"), date_format="%d/%m/%Y")
    assert read(CLEAN, date_format="%d/%m/%Y").heads.index.equals(DAYS)


def test_two_digit_years_lie_in_the_past(read):
    assert read("Date,Head\n5/13/60,1\n5/14/60,2\n").heads.index[0] == pd.Timestamp("1960-05-13")


def test_missing_values_are_counted_and_never_read_as_numbers(read):
    records = read(CLEAN + "2002-05-15,\n2002-05-16,-9999\n2002-05-20,NA\n")
    assert records.heads["Head"].dropna().tolist() == HEADS
    assert {"  days without a row: 3", "  days with a missing value: 3"} <= set(records.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_columns": ["Level"]}, "names 'Level', but the columns are: well:Head"),
        ({"decimal": "other.csv=comma"}, "names 'other.csv', which is not one of the files"),
        ({"decimal": "dot"}, "--decimal must be point or comma"),
        ({"repeated": "median"}, "--repeated must be one of"),
        ({"date_format": "%Q"}, "is not a format"),
        ({"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_a_mistyped_option_is_named(read, options, message):
    with pytest.raises(StudyError, match=message):
        read(CLEAN, **options)


def test_wells_of_one_name_are_told_apart_and_a_head_is_never_an_input(tmp_path):
    north, south = tmp_path / "north.csv", tmp_path / "south.csv"
    north.write_text(TWO_COLUMNS)
    south.write_text(TWO_COLUMNS.replace(",1,", ",5,"))
    records = read_daily_series(InputFiles([north, south], [north], head_columns=["head"]))
    assert list(records.heads) == ["north:Head (m)", "south:Head (m)"]
    assert list(records.inputs) == ["Depth"]


@pytest.mark.parametrize(
    ("file", "column", "rows", "day", "value"),
    [
        ("edwards/j17.csv", "WaterLevelElevation", 32_220, "2023-04-09", 638.52),
        ("edwards/Comal.csv", "discharge_cfs", 34_813, "2023-04-11", 138),
        ("edwards/San_Marcos.csv", "discharge_cfs", 24_425, "2023-04-09", 86),
        ("edwards/TX417945_8515.csv", "PRCP (in)", 24_959, "1946-09-02", 0.01),
        ("pastas/head_wellex.csv", "Head", 3_869, "1995-01-28", 15.92),
        ("pastas/prec_wellex.csv", "Prec", 12_065, "1985-01-02", 0.0014),
        ("pastas/evap_wellex.csv", "Evap", 8_413, "1995-01-03", 0.0002),
        ("pastas/well_wellex.csv", "Well", 12_065, "1985-01-02", 5704.5483870968),
        ("challenge/heads.csv", "head", 5_359, "2002-05-02", 374.75),
        ("challenge/heads_full.csv", "head", 7_185, "2021-12-31", 375.18),
        ("challenge/input_data.csv", "tg", 11_688, "1990-01-02", -2.74),
    ],
)
def test_public_series_are_read_unedited(reference_data, file, column, rows, day, value):
    series = read_daily_series(InputFiles([reference_data / file], head_columns=[column])).heads[
        column
    ]
    assert (len(series), series[day]) == (rows, value)
