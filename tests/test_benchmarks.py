"""The benchmark command reports what it measures. No speed is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

from benchmarks import __main__ as command
from benchmarks import scaling
from benchmarks.goals import Result, faster, near_floor, temporaries_under, within
from benchmarks.harness import Call, Row, Workload, xla

ROOT = Path(__file__).parent.parent


def result(seconds, **peers):
    return Result("row", seconds, peers, 1.0, error=0, tolerance=0, first_call=1, temporary_bytes=0)


def test_the_command_prints_and_saves_a_row(tmp_path):
    arguments = [sys.executable, "-m", "benchmarks", "op/small add", "--json", tmp_path / "results.json"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 of 1 rows failed" in done.stdout
    [row] = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (row["name"], row["error"], list(row["peers"])) == ("op/small add", 0, ["xla"])


@pytest.mark.parametrize("wrong", [lambda x: x * 1.01, lambda x: x * jnp.nan, lambda x: x.no_such_method()])
def test_a_wrong_result_fails_its_row(wrong):
    x = jnp.ones(4)
    row = Row("wrong", Workload, (Call(wrong, x), {"xla": xla(lambda x: x, x)}))
    assert list(command.run([row], [])["failures"]) == ["wrong"]


def test_goals_are_judged_against_the_right_peer():
    measured = result(2.0, xla=8.0, torch=3.0)
    assert faster(2).judge(measured)[1:] == (1.5, False)
    assert faster(2, "xla").judge(measured)[1:] == (4, True)
    assert faster(2, "absent").judge(measured) is None
    assert within(0.2, "xla").judge(measured)[1:] == (0.25, False)
    assert near_floor(1.25).judge(measured)[1:] == (2, False)
    assert temporaries_under(1).judge(measured).met
    assert faster(3).judge(result(1, xla=1), result(1, xla=16)).measured == pytest.approx(4)


def test_rows_have_distinct_names_and_means_name_rows():
    rows, means = command.everything()
    names = {row.name for row in rows}
    assert len(names) == len(rows)
    assert all(names.issuperset(mean.rows) for mean in means)


def test_the_simulation_of_many_workers_says_that_it_is_one(capsys):
    scaling.report(["softmax 1024²"])
    heading, row = capsys.readouterr().out.splitlines()
    assert heading.startswith("SIMULATED") and row.count("x") == 3
