"""Settings as people type them, and their page in the manual."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from jax_plugins.weft import settings
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.settings import NAMES, Settings, read

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "settings.md").read_text()
ROWS = {
    name: cells
    for name, *cells in re.findall(r"^\| `(WEFT_\w+)` \| (.*) \| (.*) \| `(.*)` \|$", PAGE, re.M)
}


def field(name):
    return name.removeprefix("WEFT_").lower()


def test_the_page_lists_exactly_the_settings():
    assert tuple(ROWS) == NAMES
    assert set(re.findall(r"WEFT_[A-Z_]+", PAGE)) - set(NAMES) == {"WEFT_RUN_"}


@pytest.mark.parametrize("name", NAMES)
def test_the_page_has_the_real_default_and_a_valid_example(name):
    _, default, example = ROWS[name]
    if literal := re.fullmatch(r"`(.*)`", default):
        assert read({name: literal[1]}) == Settings()
    else:
        assert getattr(Settings(), field(name)) in (None, "", (0, 0))
    assert read({name: example}) != Settings()


@pytest.mark.parametrize("name", ["WEFT_TRANSPORT", "WEFT_LOG"])
def test_the_page_has_the_real_choices(name):
    with pytest.raises(WeftError) as caught:
        read({name: "?"})
    choices = re.split(", | or ", re.search(r"must be (.*)\.", str(caught.value))[1])
    assert set(re.findall(r"`(\w+)`", ROWS[name][0])) == set(choices)


def test_the_page_quotes_a_real_message():
    with pytest.raises(WeftError) as caught:
        read({"WEFT_TRANSPORT": "udp"})
    assert str(caught.value) in PAGE


@pytest.mark.parametrize("name", NAMES)
def test_spaces_and_the_case_of_a_name_do_not_matter(name):
    example = ROWS[name][2]
    assert read({name.lower(): f" \t{example} \r\n"}) == read({name: example})
    assert read({name: ""}) == read({name: " \r"}) == Settings()
    assert settings.is_set(name, {name: example}) and not settings.is_set(name, {name: " "})


def test_the_upper_case_name_wins_unless_it_is_empty():
    assert read({"weft_timeout": "1", "WEFT_TIMEOUT": "2", "Weft_Timeout": "3"}).timeout == 2
    assert read({"weft_timeout": "1", "WEFT_TIMEOUT": ""}).timeout == 1


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("WEFT_LOCAL_DEVICES", "08", 8),
        ("WEFT_LOCAL_DEVICES", "1024", 1024),
        ("WEFT_TRANSPORT", "RDMA", "rdma"),
        ("WEFT_LOG", "Warn", "warning"),
        ("WEFT_LOG", "DEBUG", "debug"),
        ("WEFT_TLS", "Yes", True),
        ("WEFT_CHECKSUM", "0", False),
        ("WEFT_RDMA_TRAFFIC_CLASS", "0x6A", 106),
        ("WEFT_RDMA_PKEY", "0X7FFF", 0x7FFF),
        ("WEFT_PORTS", "41000", (41000, 41000)),
        ("WEFT_PORTS", "41000 - 41100", (41000, 41100)),
        ("WEFT_PORTS", "1:65535", (1, 65535)),
        ("WEFT_TIMEOUT", ".5", 0.5),
        ("WEFT_TIMEOUT", "1E3", 1000),
        ("WEFT_COORDINATOR", "[fd77::1]:7171", "[fd77::1]:7171"),
        ("WEFT_RDMA_DEVICE", "ibP1p0:2", "ibP1p0:2"),
        ("WEFT_TOKEN", "Two Words", "Two Words"),
        ("WEFT_DRIVER", "/My Plugins/A.so", "/My Plugins/A.so"),
        ("WEFT_DUMP", "~/Programs", Path.home() / "Programs"),
        ("WEFT_DUMP", "~no-such-user/a", Path("~no-such-user/a")),
        ("WEFT_DRIVER_OPTIONS", "a = 2, b=-.5,C=TRUE,", {"a": 2, "b": -0.5, "C": True}),
        (
            "WEFT_DRIVER_OPTIONS",
            "a=x=y,b=,c=it's,d='",
            {"a": "x=y", "b": "", "c": "it's", "d": "'"},
        ),
        ("WEFT_DRIVER_OPTIONS", """a="007",b='x,y=z'""", {"a": "007", "b": "x,y=z"}),
        (
            "WEFT_DRIVER_OPTIONS",
            "a=[0, 1],b=[],c=[::1]:80",
            {"a": [0, 1], "b": [], "c": "[::1]:80"},
        ),
    ],
)
def test_good_values(name, text, value):
    found = getattr(read({name: text}), field(name))
    assert found == value
    assert not isinstance(value, dict) or repr(found) == repr(value)


BAD = {
    "WEFT_TLS": ["maybe", "2"],
    "WEFT_RDMA_TRAFFIC_CLASS": ["256", "-1", "af31"],
    "WEFT_RDMA_SERVICE_LEVEL": ["16"],
    "WEFT_RDMA_PKEY": ["8001", "0x8000", "0x10000"],
    "WEFT_LOCAL_DEVICES": ["0", "-1", "1025", "2.0", "two", "0,1"],
    "WEFT_TRANSPORT": ["udp", "tcp,shm", '"tcp"'],
    "WEFT_LOG": ["1", "verbose"],
    "WEFT_PORTS": ["0", "9-1", "1-65536", "41000-", "-41000", "1-2-3", "41000,41001"],
    "WEFT_TIMEOUT": ["0", "-1", "nan", "inf", "30s", "1,800", "1e9"],
    "WEFT_COORDINATOR": ["head", "head:", ":7171", "head:0", "http://head:7171", "fd77::1:7171"],
    "WEFT_RDMA_DEVICE": [":1", "mlx5_0:one", "mlx5_0:1:2:3", "mlx5_0 mlx5_1"],
    "WEFT_DRIVER_OPTIONS": ["a", "=1", "a=0,1", "a=[0.5]", f"a={2**63}"],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_quoted_with_what_is_valid(name):
    for text in BAD[name]:
        with pytest.raises(
            WeftError, match=re.escape(f"{name}={text!r} is not valid. It must be ")
        ):
            read({name: text})


@hypothesis_settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(NAMES), st.text("019-+.:,=[]'\" e~/²٣\udcff"))
def test_any_text_is_read_or_refused_by_name(name, text):
    try:
        assert (getattr(read({name: text}), field(name)) is not None) or not text.strip()
    except WeftError as error:
        assert name in str(error)


def test_an_unknown_name_gets_the_nearest_and_the_list_but_keeps_its_value_private():
    others = {"WEFT_RUN_ATTEMPT": "0", "WEFT_LOG": "info", "WEFT_EMPTY": "", "WEFTED": "1"}
    [near] = settings.unknown_names({"WEFT_TOKN": "hunter2", **others})
    assert "Did you mean WEFT_TOKEN?" in near and "hunter2" not in near
    [far] = settings.unknown_names({"weft_colour_scheme": "red"})
    assert "Did you mean" not in far and all(name in far for name in NAMES)


def test_the_token_is_not_in_the_repr():
    assert "hunter2" not in repr(read({"WEFT_TOKEN": "hunter2"}))
