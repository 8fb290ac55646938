import math

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.prometheus import samples_named


def test_only_the_named_series_are_read_and_a_broken_line_costs_no_other():
    broken = "up{broken} 1\nup{, =a} 1\n"
    page = '# TYPE up counter\nup{pod="a\\"}"} 2e1 17\r\nup_too 1\n' + broken + 'up{pod="b"}\tN/A\nup 3'
    first, blank, last = samples_named(page, ["up"])
    assert (first.name, first.labels, first.value, last.value) == ("up", {"pod": 'a"}'}, 20, 3)
    assert blank.labels == {"pod": "b"}
    assert math.isnan(blank.value)


@given(st.text('up{}=",\\ #1\t'))
def test_no_page_makes_it_raise(rest):
    assert {sample.name for sample in samples_named(f"up{{{rest}}} 1", ["up"])} <= {"up"}
