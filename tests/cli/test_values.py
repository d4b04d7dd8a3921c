import pytest
import typer

from agentfsm.cli.values import time_span


@pytest.mark.parametrize(
    ("word", "seconds"),
    [
        ("30", 30),
        (" .5 ", 0.5),
        ("500ms", 0.5),
        ("1h30m", 5400),
        ("1H 30 min", 5400),
        ("7 days", 604800),
        ("2w", 1209600),
    ],
)
def test_times_are_read_as_people_write_them(word, seconds):
    assert time_span(word) == seconds


@pytest.mark.parametrize("word", ["", "1h30", "-5s", "1,5h", "3 months", "h", "1e3", "1.2.3s"])
def test_a_time_that_is_unclear_is_refused(word):
    with pytest.raises(typer.BadParameter, match="is not a time"):
        time_span(word)
