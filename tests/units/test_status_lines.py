"""What `status` prints for a report."""

import click
import pytest
from msgspec import structs

from trtd.base.accuracy import Accuracy
from trtd.cli.tables import View, status_lines
from trtd.config.profiles import Range
from trtd.status.report import Estimate, Progress, Report, Row, RowDetail
from trtd.status.wording import outlook, short_ranges
from trtd.store.manifest import Binding

HEALTHY = Row(
    *("default", "resnet", "default", "ready", "current", True, "/e"),
    notes=("its ranges were chosen", "it was converted"),
    precision="fp16",
    accuracy=Accuracy("samples", 64, 0.99999, 0.9984, "top-1 is the same"),
    detail=RowDetail(ranges="1..32x3x224x224"),
)
HELD = structs.replace(HEALTHY, model="yolo", state="waiting", held=True, reason="held, since")
FAILED = Row("default", "zebra", None, "failed", error="zebra.onnx: it is empty")


def lines_of(rows, width=80, most=None, is_verbose=False):
    lines = status_lines(Report(engines=tuple(rows)), View(width, most, is_verbose), height=24)
    return [click.unstyle(line) for line in lines if line][1:]


def crowd(count, row=HEALTHY):
    return [structs.replace(row, model=f"{row.model}{n}") for n in range(count)]


def test_a_healthy_slot_has_one_line_after_those_that_need_attention():
    warned = structs.replace(HEALTHY, model="vit", notes=("why", "warning: it changed"))
    plain = structs.replace(HEALTHY, model="a", precision="fp32", accuracy=None)

    assert lines_of([plain, HEALTHY, warned, HELD, FAILED], width=100) == [
        "SLOT            STATE   SERVING  PRECISION  ACCURACY        RANGES",
        "zebra           failed  none",
        "  zebra.onnx: it is empty",
        "yolo@default    held    current  fp16       0.9984 samples  1..32x3x224x224",
        "  held, since",
        "vit@default     ready   current  fp16       0.9984 samples  1..32x3x224x224",
        "  warning: it changed",
        "a@default       ready   current  fp32       not compared    1..32x3x224x224",
        "resnet@default  ready   current  fp16       0.9984 samples  1..32x3x224x224",
        "5 slots: 1 failed, 1 held, 3 ready; 1 with a warning",
    ]
    verbose = "\n".join(lines_of([HEALTHY], is_verbose=True))
    assert all(text in verbose for text in (*HEALTHY.notes, "top-1 is the same"))


@pytest.mark.parametrize("width", [40, 55, 62, 70, 80])
def test_a_narrow_terminal_loses_the_last_columns(width):
    _, row, _ = lines = lines_of([HEALTHY], width)
    assert max(map(len, lines)) <= width
    assert row.split()[:4] == ["resnet@default", "ready", "current", "fp16"]


def test_both_ends_of_a_long_list_name_the_failed_and_the_held():
    lines = lines_of([*crowd(998), HELD, FAILED])

    assert [line.split()[0] for line in lines[1:5:2]] == ["zebra", "yolo@default"]
    assert lines[-3:] == [
        "failed: zebra",
        "held: yolo@default",
        "1000 slots: 1 failed, 1 held, 998 ready",
    ]


def test_many_failures_do_not_hide_a_hold():
    lines = lines_of([*crowd(50, FAILED), HELD], most=5)
    assert lines[-3:-1] == ["failed: zebra0, zebra1, zebra2 and 47 more", "held: yolo@default"]


def test_the_queue_is_listed_in_its_order_with_its_end():
    def row(name, state, left, **fields):
        return Row("default", name, "default", state, estimate=Estimate(74, left), **fields)

    rows = [
        row("a", "queued", 188, queue_position=2),
        row("b", "queued", 114, queue_position=1),
        row("c", "building", 40, progress=Progress("checking accuracy", None, 34)),
    ]
    assert [" ".join(line.strip("─ ").split()) for line in lines_of(rows)[1:]] == [
        "c@default building none",
        "34s checking accuracy",
        "done in about 40s",
        "b@default queued none",
        "1st in the queue, done in about 1m55s",
        "a@default queued none",
        "2nd in the queue, done in about 3m",
        "3 slots: 1 building, 2 queued",
        "All done in about 3m.",
    ]
    unknown = row("d", "queued", None, queue_position=12)
    assert outlook(unknown) == "12th in the queue, took 1m14s last time"
    assert "All done" not in lines_of([*rows, unknown])[-1]


def test_ranges_in_short_tell_each_shape_once():
    tokens = Binding("ids", "int64", (-1, -1), range=Range((1, 1), (1, 128), (8, 512)))
    assert short_ranges([tokens, tokens, Binding("rate", "int64", ())]) == "1..8x1..512"
    assert short_ranges(Binding("x", "float32", (1, n)) for n in range(5)) == "1x0, 1x1, 1x2, +2"
