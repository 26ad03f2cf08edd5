import pytest

from catsieve.core.errors import InputError
from catsieve.structures.label_tables import read_labels


@pytest.fixture
def read_table(tmp_path):
    def read_table(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels(tmp_path / "labels.csv")

    return read_table


@pytest.mark.parametrize(
    "text",
    [
        "name,adsorption_energy\n0012,-1.25\nNA,0.5\n",
        "\ufeffname;adsorption_energy\r\n0012;-1,25\r\nNA;0,5\r\n",
        "name\tadsorption_energy\n0012\t−1.25\nNA\t+5e-1",
        ' Name , Adsorption Energy (eV)\n\n0012, "-1,25"\n,\nNA , .5\n',
        "Run of May\n\nadsorption_energy,name,\n-1.25,0012,\n0.5,NA,\n",
        "name,adsorption_energy\n0012,-1.25\nname,adsorption_energy\nNA,0.5\n",
    ],
)
def test_csv_dialects_give_same_table(read_table, text):
    assert read_table(text).to_dict() == {"adsorption_energy": {"0012": -1.25, "NA": 0.5}}


def test_extra_columns_and_duplicate_names_are_kept(read_table):
    table = read_table("name,adsorption_energy,facet,layers,dopant\na,1,001,4,Na\na,2,110,5,NA\n")
    assert list(table.index) == ["a", "a"]
    assert table.iloc[:, 1:].to_dict("list") == {
        "facet": ["001", "110"],
        "layers": [4, 5],
        "dopant": ["Na", "NA"],
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,1\n\nb,\n", "line 4: .* b is blank"),
        ("a,NaN\n", "line 2: .* a is 'NaN'"),
        ("a,1e999\n", "1e999"),
        ("a,-1,25\n", "line 2.*decimals with a point"),
        (",1\n", "line 2 has no name"),
        ("", "no rows"),
    ],
)
def test_error_names_invalid_row(read_table, rows, message):
    with pytest.raises(InputError, match=message):
        read_table("name,adsorption_energy\n" + rows)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("name,total_energy\na,1\n", "utf-8", "needs a header"),
        ("name,adsorption_energy,Adsorption energy\na,1,2\n", "utf-8", "two columns"),
        ("name,adsorption_energy,note\na,-1,25,\n", "utf-8", "decimals with a point"),
        ("name,adsorption_energy\na,1\n", "utf-16", "UTF-8"),
    ],
)
def test_invalid_file_is_refused(read_table, text, encoding, message):
    with pytest.raises(InputError, match=message):
        read_table(text, encoding)


def test_error_names_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv"):
        read_labels(tmp_path / "absent.csv")
